"""How a fused class says which stock class it stands in for."""

from collections.abc import Callable
from typing import Any, TypeVar

from ..._layer_swap import Swap, become, qualified_name
from ..._source_digest import unknown_version

Fused = TypeVar("Fused", bound=type)

SWAPS: dict[str, Swap] = {}


def rule(fusion: str, *, digests: str, methods: str = "forward") -> Callable[[Fused], Fused]:
    """Makes a class the fused form of its last base.

    `digests` lists the `source_digest` of that base's `methods` in each release that the class was checked against.
    If the class has `objection(self)`, that is asked of the stock layer, as `Swap.objection` is.
    """

    def register(fused: Fused) -> Fused:
        stock = fused.__bases__[-1]

        def objection(layer: Any) -> str | None:
            if unknown := unknown_version(stock, methods, digests):
                return unknown
            reason: str | None = fused.objection(layer) if hasattr(fused, "objection") else None
            return reason

        SWAPS[qualified_name(stock)] = Swap(become(fused), fusion, objection)
        return fused

    return register
