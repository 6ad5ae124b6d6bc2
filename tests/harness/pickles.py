"""Pickled optimised models name private classes and functions, which so must keep their places."""

import io
import pickle
from pathlib import Path

ON_RECORD = frozenset((Path(__file__).parents[1] / "stored" / "pickled_names.txt").read_text().split())


class _CheckingUnpickler(pickle.Unpickler):
    def find_class(self, module, name):
        if module.startswith("lightop.") and "._" in module:
            assert f"{module}:{name}" in ON_RECORD, f"add {module}:{name} to tests/stored/pickled_names.txt"
        return super().find_class(module, name)


def through_pickle(value):
    return _CheckingUnpickler(io.BytesIO(pickle.dumps(value))).load()
