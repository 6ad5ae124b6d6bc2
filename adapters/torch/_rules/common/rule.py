"""How a fused class says which stock class it stands in for."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from lightop._fuse.rules import Swap, become, qualified_name
from lightop._fuse.source_digest import objection_to_code

Fused = TypeVar("Fused", bound=type)

SWAPS: dict[str, Swap] = {}


def _register(fused: Any, swap: Swap) -> None:
    stock = fused.__bases__[-1]

    def stock_twin(layer: Any) -> Any:
        """TorchScript cannot compile a fused class, and takes this in its place."""
        twin = object.__new__(stock)
        vars(twin).update(vars(layer), _modules=dict(layer._modules))
        return twin

    fused.__prepare_scriptable__ = stock_twin
    SWAPS[qualified_name(stock)] = swap


def rule(fusion: str, *, digests: str, methods: str = "forward", reads: Sequence[Any] = ()) -> Callable[[Fused], Fused]:
    """Makes a class the fused form of its last base.

    `digests` lists the `source_digest` of that base's `methods`, and of the other stock functions that it
    `reads` in place of calling, in each release that the class was checked against.
    If the class has `objection(self)`, that is asked of the stock layer, as `Swap.objection` is.
    """

    def register(fused: Fused) -> Fused:
        stock = fused.__bases__[-1]

        def to_code() -> str | None:
            return objection_to_code(digests, *[getattr(stock, method, None) for method in methods.split()], *reads)

        def objection(layer: Any) -> str | None:
            if patched := [method for method in methods.split() if method in vars(layer)]:
                return f"its {patched[0]} has been replaced"
            reason: str | None = fused.objection(layer) if hasattr(fused, "objection") else None
            return reason

        _register(fused, Swap(become(fused), fusion, objection, to_code))
        return fused

    return register


def apply_rule(register: Callable[[type], type], mixin: type, *stocks: type) -> tuple[type, ...]:
    """Makes a fused form of each of some stock classes that have the same code."""
    return tuple(register(type(stock.__name__, (mixin, stock), {"__module__": mixin.__module__})) for stock in stocks)


def with_stock_classes(*fused: type) -> tuple[type, ...]:
    """A block is fused before its parts are, so it meets them in both forms."""
    return (*fused, *(cls.__bases__[-1] for cls in fused))
