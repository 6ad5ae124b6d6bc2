"""A fused layer is pickled and copied as its stock class and its state, and is fused again once it has that state.

So a pickle names only `lightop.rebuild_layer`, and fused classes are free to change.
"""

import copyreg
import functools
import importlib
from typing import Any

import lightop

_FRAMEWORKS = ("torch", "paddle", "oneflow")
# Marks one of lightop's public layers that stands in for a stock one. See `stand_in` in swap.py.
_STAND_IN = "_runs_stock_if"


def pickle_as_stock(fused: type, form: str = "") -> None:
    """`form` tells apart the fused classes of one stock class. Pickles hold it, so it must keep its meaning."""
    stock = next(base for base in fused.__mro__ if not base.__module__.startswith("lightop."))
    is_public = fused.__module__.endswith(".nn")

    def reduce(layer: Any) -> tuple[Any, ...]:
        plain: tuple[Any, ...] = tuple(object.__reduce_ex__(layer, 2))
        if not is_public:
            return lightop.rebuild_layer, (stock, form), *plain[2:]
        state = {name: value for name, value in plain[2].items() if name != _STAND_IN}
        return (lightop.rebuild_layer, (stock, form), state) if _STAND_IN in vars(layer) else plain

    copyreg.pickle(fused, reduce)


@functools.cache
def awaiting_state(stock: Any, form: str = "") -> type:
    """The class of a layer while it is unpickled. What it is fused to may depend on its parts, which come later."""
    framework = next(name for base in stock.__mro__ if (name := base.__module__.partition(".")[0]) in _FRAMEWORKS)

    def set_state(layer: Any, state: dict[str, Any]) -> None:
        object.__setattr__(layer, "__class__", stock)
        if hasattr(stock, "__setstate__"):
            stock.__setstate__(layer, state)
        else:
            vars(layer).update(state)
        importlib.import_module(f"lightop.{framework}._fuse").fuse_again(layer, form)

    return type(stock.__name__, (stock,), {"__module__": __name__, "__setstate__": set_state})
