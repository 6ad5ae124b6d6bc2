"""Fused deep-learning operators. Import `lightop.torch`, `lightop.paddle` or `lightop.oneflow` to use them.

Importing this package imports no framework. Asking it for a layer, as in `from lightop import LnAddDropout`,
gives the PyTorch one.
"""

import importlib
import sys
from typing import Any

from ._fuse.pickling import awaiting_state
from ._migrations import OldModules
from ._version import __version__

__all__ = ["__version__", "rebuild_layer"]

sys.meta_path.append(OldModules())


def rebuild_layer(stock_class: type, form: str = "") -> Any:
    """What a pickle of an optimised layer calls. The layer becomes `stock_class`, and is optimised, with its state."""
    return object.__new__(awaiting_state(stock_class, form))


def __getattr__(name: str) -> Any:
    if name == "teller":
        return importlib.import_module("lightop.teller")
    if not name.startswith("_") and (written := importlib.import_module("lightop._ops").LAYERS.get(name)):
        is_every_frameworks = written.__module__ == __name__  # an enum
        return written if is_every_frameworks else getattr(importlib.import_module("lightop.torch.nn"), name)
    raise AttributeError(f"module 'lightop' has no attribute {name!r}")
