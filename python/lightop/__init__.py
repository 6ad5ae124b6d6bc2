"""Fused deep-learning operators. Import `lightop.torch`, `lightop.paddle` or `lightop.oneflow` to use them.

Importing this package imports no framework. Asking it for a layer, as in `from lightop import LnAddDropout`,
gives the PyTorch one.
"""

import importlib
from typing import Any

from ._version import __version__

__all__ = ["__version__"]


def __getattr__(name: str) -> Any:
    if name == "teller":
        return importlib.import_module("lightop.teller")
    if not name.startswith("_") and name in importlib.import_module("lightop._ops").LAYERS:
        return getattr(importlib.import_module("lightop.torch.nn"), name)
    raise AttributeError(f"module 'lightop' has no attribute {name!r}")
