"""Why a handwritten rule may stand in for whichever release of its library is installed."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from .reach import Place, functions_reached, is_from, package_of

DIFFERS = "its rule gives another result than this release's code"


class Proof:
    """A rule is proved for the functions that it stands in for, if they are unpatched and its probe agrees with them.

    `probe` runs the stock and the fused form of a tiny layer, and returns None or what is wrong.
    """

    def __init__(self, framework: str, places: Sequence[Place], probe: Callable[[], str | None]) -> None:
        self._places, self._probe = places, probe
        self._packages = {framework, "lightop", *(package_of(owner) for owner, _ in places)}
        self._failures: dict[tuple[Any, ...], str] = {}
        self.proved: tuple[tuple[Any, str, Any], ...] = ()
        self.methods: tuple[str, ...] = ()  # those that a layer's own attribute could hide, but for forward

    def stands(self) -> bool:
        """Runs on each call of a fused layer."""
        for owner, name, function in self.proved:
            if getattr(owner, name) != function:  # torch.compile of 2.11 cannot ask `is` of an operator
                return False
        return bool(self.proved)

    def replaced_method(self, layer: Any) -> str | None:
        own = layer.__dict__
        for name in self.methods:
            if name in own:
                return f"its {name} has been replaced"
        return None

    def objection(self) -> str | None:
        """Proves the rule for the code as it is now, unless that has been tried."""
        if self.stands():
            return None
        for owner, name in self._places:
            if not hasattr(owner, name):
                return f"its rule needs {owner.__name__}.{name}, which this release lacks"
        reached = functions_reached(self._places)
        for (owner, name), function in reached.items():
            if not is_from(self._packages, function):
                return f"{owner.__name__}.{name} has been replaced"
        functions, before = tuple(reached.values()), (self.proved, self.methods)
        if functions in self._failures:
            return self._failures[functions]
        # The probe's layer must pass the guard.
        self.proved = tuple((owner, name, function) for (owner, name), function in reached.items())
        self.methods = tuple({name for owner, name in reached if isinstance(owner, type)} - {"forward", "__call__"})
        try:
            failure = self._verdict()
        finally:
            proved, (self.proved, self.methods) = (self.proved, self.methods), before
        if failure:
            self._failures[functions] = failure
        else:
            self.proved, self.methods = proved
        return failure

    def _verdict(self) -> str | None:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return self._probe()
        except Exception as error:  # another release may fail in any way
            first_line = str(error).partition("\n")[0]
            return f"its rule's probe raised {type(error).__name__} on this release: {first_line}"
