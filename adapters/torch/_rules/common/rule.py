"""How a fused class says which stock class it stands in for, and the guard that all such classes share."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import FunctionType
from typing import Any, TypeVar

from lightop._fuse.classes import in_the_likeness
from lightop._fuse.generated import with_own_code
from lightop._fuse.proof import Proof
from lightop._fuse.reach import Place, attributes_read
from lightop._fuse.rules import RULE, Swap, become
from lightop.torch._kit import KIT
from lightop.torch._rules import SWAPS

from .parts import objection_to_part
from .probes import Case, difference

Fused = TypeVar("Fused", bound=type)
Parts = Mapping[str, tuple[type, ...]]
# These switch no formula.
_MODES = frozenset({"training", "gradient_checkpointing"})


class Rule:
    """Makes a class the fused form of its last base. Each method that it overrides runs only while `holds`.

    `probe` makes the cases that prove it, in which the rules of the classes in `needs` are applied too. `parts` has the
    layers that it reads in place of calling, by their paths, with the classes that each may have; NoneType lets one be
    absent. `reads` has any other code that it stands in for. A rule that `passes_on` its call to the stock code
    suits any settings. The class may have `objection(self)`, as a `Swap` has, and `as_stock`, which is called
    in place of the stock forward when the rule does not hold.
    """

    def __init__(
        self,
        fused: Any,
        fusion: str,
        probe: Callable[[], Iterable[Case]],
        parts: Parts | None = None,
        reads: Sequence[Place] = (),
        needs: Sequence[type] = (),
        passes_on: bool = False,
    ) -> None:
        self.fused, self.stock, self._cases, self._needs = fused, fused.__bases__[-1], probe, needs
        self._parts = tuple((tuple(path.split(".")), classes) for path, classes in (parts or {}).items())
        self._own_objection, self._passes_on = getattr(fused, "objection", None), passes_on
        members = {name: value for cls in (*fused.__bases__[:-1], fused) for name, value in vars(cls).items()}
        self._methods = {n: f for n, f in members.items() if isinstance(f, FunctionType) and hasattr(self.stock, n)}
        called = [(cls, "forward") for _, classes in self._parts for cls in classes if cls is not type(None)]
        self.proof = Proof("torch", [*((self.stock, name) for name in self._methods), *called, *reads], self._probe)
        self._settings: dict[str, set[Any]] = {}
        setattr(fused, RULE, self)
        SWAPS[self.stock] = Swap(become(fused), fusion, self._objection_to_new, self.proof.objection, self._absorbed)

    def holds(self, layer: Any) -> bool:
        return not KIT.is_watched() and self.proof.stands() and self.objection(layer) is None

    def objection(self, layer: Any) -> str | None:
        if reason := self.proof.replaced_method(layer):
            return reason
        if self._own_objection is not None and (reason := self._own_objection(layer)) is not None:
            return reason
        for path, classes in self._parts:
            part = _part_at(layer, path)
            if reason := objection_to_part(path[-1], part, classes) or (
                None if part is None else self.proof.replaced_method(part)
            ):
                return reason
        return None

    def _objection_to_new(self, layer: Any) -> str | None:
        """A later release may add an option that the probe leaves at its default."""
        if (reason := self.objection(layer)) is not None:
            return reason
        for name, setting in _settings_of(layer).items():
            if setting not in self._settings.get(name, (setting,)):
                return f"its rule is not proved for its {name}"
        return None

    def _absorbed(self, layer: Any) -> list[Any]:
        return [part for path, _ in self._parts if (part := _part_at(layer, path)) is not None]

    def _probe(self) -> str | None:
        for name, method in self._methods.items():
            ours, theirs = inspect.signature(method).parameters, inspect.signature(getattr(self.stock, name)).parameters
            if list(ours) != list(theirs) and all(each.kind != each.VAR_KEYWORD for each in ours.values()):
                return f"its {name} takes other arguments in this release than its rule"
        # One that is not proved is left out, as it will be in the model.
        others = [rule for cls in self._needs if not (rule := getattr(cls, RULE)).proof.objection()]
        classes = {rule.stock: rule.fused for rule in (self, *others)}
        read = attributes_read(function for _, _, function in self.proof.proved) - _MODES

        def fuse(model: Any) -> None:
            for layer in model.modules():
                if type(layer) is self.stock:
                    for name, setting in _settings_of(layer).items():
                        if name in read and not self._passes_on:
                            self._settings.setdefault(name, set()).add(setting)
                become(classes.get(type(layer), type(layer)))(layer)

        if failure := difference(self._cases, fuse):
            return failure
        for name, method in self._methods.items():
            setattr(self.fused, name, self._guarded(name, method))
        return None

    def _guarded(self, _name: str, _method: Any) -> Any:
        # TorchScript looks the stock code's global names up in this closure first.
        _rule, _stock, _otherwise = self, self.stock, getattr(self.fused, "as_stock", None)

        def guarded(layer: Any, *arguments: Any, **options: Any) -> Any:
            if _rule.holds(layer):
                return _method(layer, *arguments, **options)
            return (getattr(_stock, _name) if _otherwise is None else _otherwise)(layer, *arguments, **options)

        return in_the_likeness(KIT, with_own_code(guarded, f"{_stock.__name__}_{_name}"), getattr(_stock, _name))


def rule(fusion: str, probe: Callable[[], Iterable[Case]], **options: Any) -> Callable[[Fused], Fused]:
    def register(fused: Fused) -> Fused:
        Rule(fused, fusion, probe, **options)
        return fused

    return register


def fused_form(mixin: type, stock: type) -> Any:
    """For stock classes that have the same code."""
    return type(stock.__name__, (mixin, stock), {"__module__": mixin.__module__})


def runs_fused(layer: Any, fused: Any) -> bool:
    """For a rule that holds to ask of another's layer."""
    other = fused._lightop_rule
    return type(layer) is fused and other.proof.stands() and other.objection(layer) is None


def _part_at(layer: Any, path: tuple[str, ...]) -> Any:
    for name in path:
        layer = layer._modules.get(name)
    return layer


def _settings_of(layer: Any) -> dict[str, Any]:
    """Its switches, and which of its other attributes are set."""
    attributes = {**vars(layer), **layer._modules, **layer._parameters, **layer._buffers}
    return {name: value if isinstance(value, bool | str | None) else ... for name, value in attributes.items()}
