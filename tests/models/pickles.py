"""A pickle may name only what is public, so that all else is free to change."""

import io
import pickle


class _PublicOnly(pickle.Unpickler):
    def find_class(self, module, name):
        assert not (module.startswith("lightop") and "._" in f"{module}.{name}"), f"{module}:{name} is private"
        return super().find_class(module, name)


def through_pickle(value):
    return _PublicOnly(io.BytesIO(pickle.dumps(value))).load()
