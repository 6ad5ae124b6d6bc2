"""The rules of `optimize`, a file for each family of models. A file is imported when one of its classes is met.

Pickled models name the fused classes, so those keep their files and names.
"""

import importlib
import sys

from ..._layer_swap import Swap
from .rule import SWAPS

# By the module that defines the stock classes.
_FAMILIES = {
    "torch.nn.modules.normalization": "torch_norms",
}
# Within a major version, each rule checks the stock code that it stands in for.
_MAJOR_VERSIONS = {"torch": "2", "transformers": "5", "timm": "1", "diffusers": "0", "torchvision": "0"}


def find_swap(stock_class: str) -> Swap | str | None:
    module = stock_class.rpartition(".")[0]
    if module not in _FAMILIES:
        return None
    library = module.partition(".")[0]
    version = str(sys.modules[library].__version__)
    if version.partition(".")[0] == _MAJOR_VERSIONS[library]:
        try:
            importlib.import_module(f".{_FAMILIES[module]}", __name__)
            return SWAPS.get(stock_class)
        except (ImportError, AttributeError):
            pass  # this release lacks a class that the rules extend
    return f"its rules do not know {library} {version}"
