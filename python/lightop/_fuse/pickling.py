"""A fused layer is pickled and copied as its stock class and its state, and is fused again once it has that state.

So a pickle names only `lightop.rebuild_layer`, and fused classes are free to change.
"""

import copyreg
import functools
import importlib
from typing import Any

import lightop
from lightop._core.backend import FRAMEWORKS

from .rules import become, quiet_subclass


def pickle_as_stock(fused: type, stock: type, form: str = "") -> None:
    """`form` tells apart the fused classes of one stock class. Pickles hold it, so it must keep its meaning."""
    copyreg.pickle(fused, lambda layer: (lightop.rebuild_layer, (stock, form), *object.__reduce_ex__(layer, 2)[2:]))  # type: ignore[arg-type, return-value]


@functools.cache
def awaiting_state(stock: Any, form: str = "") -> type:
    """The class of a layer while it is unpickled. What it is fused to may depend on its parts, which come later."""
    framework = next(name for base in stock.__mro__ if (name := base.__module__.partition(".")[0]) in FRAMEWORKS)

    def restore(layer: Any, state: dict[str, Any]) -> None:
        become(stock)(layer)
        set_state(stock, layer, state)
        importlib.import_module(f"lightop.{framework}._fuse").fuse_again(layer, form)

    return quiet_subclass(stock, {"__module__": __name__, "__setstate__": restore})


def set_state(stock: Any, layer: Any, state: dict[str, Any]) -> None:
    if hasattr(stock, "__setstate__"):
        stock.__setstate__(layer, state)
    else:
        layer.__dict__.update(state)
