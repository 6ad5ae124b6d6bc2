"""The ops' tests. Each `<family>/*cases.py` has `SPECS`, which this folder's generic checks take up by themselves."""

import functools
import importlib
from pathlib import Path

ALL_SPECS = [
    spec
    for file in sorted(Path(__file__).parent.glob("*/*cases.py"))
    for spec in importlib.import_module(f"{__name__}.{file.parent.name}.{file.stem}").SPECS
]
SPECS = {spec.name: spec for spec in ALL_SPECS if spec.generic}
RANDOM_SPECS = {name: spec for name, spec in SPECS.items() if spec.mask_probe}


@functools.cache
def spec_of(op):
    """The spec whose cases reach a declared forward op."""
    for spec in ALL_SPECS:
        if op.name in spec.op_names:
            return spec
    raise LookupError(f"no case reaches the op {op.name}. Give it a Spec in tests/ops/<family>/cases.py")
