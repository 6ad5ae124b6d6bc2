"""`explain`: what runs on lightop's kernels in a model as it is now, and why the rest does not."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import MethodType
from typing import Any

from lightop import teller
from lightop._core.table import aligned

from .attempts import DECLINED
from .classes import fused_class, variants_in_force
from .kit import EXCLUDED, STOCK_CLASS, Kit, stock_class
from .layers import has_rules_class, is_changed, layers_of, original_class, rule_for
from .rules import Swap
from .source import Unreadable

Outcome = tuple[bool, str]
# The layers that a report accounts for even if they are left.
_NORM_OR_ACTIVATION = re.compile(r"Norm(Act)?(\d[dD])?$|LU\d?$|GELU|Activation$|[sS]wish$|Silu$|Mish$")
_NOT_OPTIMISED = "`optimize` has not been called since it could be fused"
_DECLINED = "no gain or no kernel for its calls so far"


@dataclass(frozen=True)
class Entry:
    name: str  # the layer's, which is empty for the model itself
    kind: str  # its class's
    fused: bool
    detail: str  # what runs as one op, or why the layer is left


@dataclass(frozen=True)
class Report:
    """An entry for each layer that is fused, and for each norm or activation that is not. It prints as a table."""

    entries: tuple[Entry, ...]

    def __iter__(self) -> Iterator[Entry]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __str__(self) -> str:
        if not self.entries:
            return "lightop found nothing that it can fuse"
        counts = Counter((entry.kind, entry.fused, entry.detail) for entry in self)
        firsts = {(entry.kind, entry.fused, entry.detail): entry.name for entry in reversed(self.entries)}
        rows = [
            [
                kind,
                str(count),
                firsts[kind, fused, detail] or "(the model)",
                f"{'fused' if fused else 'left'}: {detail}",
            ]
            for (kind, fused, detail), count in counts.items()
        ]
        return aligned([["layer", "count", "first", "outcome"], *rows], text_columns=4)

    __repr__ = __str__


def explain(kit: Kit, model: Any) -> Report:
    layers = layers_of(kit, "explain", model)
    with kit.unwrapped(model):
        hosts = {id(part): layer for _, layer in layers for part in _absorbed_parts(kit, layer)}
        have_nothing: set[Any] = set()
        entries = (
            Entry(name, type(layer).__name__, *outcome)
            for name, layer in layers
            for outcome in _outcomes(kit, layer, model, hosts.get(id(layer)), have_nothing)
        )
        return Report(tuple(entries))


def _runs_own_forward(layer: Any) -> bool:
    own = MethodType(type(layer).forward, layer)
    return "forward" not in vars(layer) or any(isinstance(v, MethodType) and v == own for v in vars(layer).values())


def _absorbed_parts(kit: Kit, layer: Any) -> Iterable[Any]:
    if not is_changed(layer) or not _runs_own_forward(layer):
        return ()
    if STOCK_CLASS in vars(type(layer)):
        fusions = [each for variant in variants_in_force(layer).values() for each in variant.fusions]
        return [part(layer) for each in fusions if each.runs(layer) for part in each.parts]
    rule = rule_for(kit, layer)
    return rule.parts(layer) if isinstance(rule, Swap) and rule.objection_to(layer) is None else ()


def _outcomes(kit: Kit, layer: Any, model: Any, host: Any, have_nothing: set[Any]) -> Iterator[Outcome]:
    is_notable = bool(_NORM_OR_ACTIVATION.search(type(layer).__name__))
    if EXCLUDED in vars(layer):
        outcomes = [(False, "it is excluded")] if is_notable else []
    elif host is not None:
        outcomes = [(True, f"in its {type(host).__name__}")] if is_notable else []
    elif original_class(layer).__module__.startswith("lightop."):
        outcomes = [(True, "it is lightop's own layer")]
    elif is_changed(layer) and not _runs_own_forward(layer):
        outcomes = [(False, "its forward has been replaced")]
    else:
        outcomes = [*_by_rule(kit, layer), *_by_recognition(kit, layer, is_notable, have_nothing)]
    for fused, detail in outcomes:
        obstacle = _obstacle(kit, layer, model) if fused else None
        yield (False, obstacle) if obstacle else (fused, detail)


def _obstacle(kit: Kit, layer: Any, model: Any) -> str | None:
    if kit.is_watched():
        return "a hook on every layer must see the stock code"
    # Every training op covers the same dtypes and devices as this one.
    dtype, device = kit.dtype_and_device(layer, model)
    verdict = teller.layernorm([None, None], dtype=dtype, device=device)
    return None if verdict.profitable else verdict.reason


def _by_rule(kit: Kit, layer: Any) -> Iterator[Outcome]:
    rule = rule_for(kit, layer)
    if isinstance(rule, str):
        yield False, rule
    elif rule is not None:
        objection = None if rule.is_applied(layer) else rule.objection_to(layer)
        is_in_force = rule.is_applied(layer) or has_rules_class(layer)
        if objection or (objection is None and not is_in_force):
            yield False, objection or _NOT_OPTIMISED
        elif objection is None:
            yield True, rule.fusion


def _by_recognition(kit: Kit, layer: Any, is_notable: bool, have_nothing: set[Any]) -> Iterator[Outcome]:
    stock = stock_class(type(layer))
    if stock is not type(layer):
        variants = variants_in_force(layer)
        named = [
            (each.name if name == "forward" else f"{each.name} in {name}", each)
            for name, variant in variants.items()
            for each in variant.fusions
        ]
        fused = dict.fromkeys(name for name, each in named if each.runs(layer))
        declined = dict.fromkeys(
            name for name, each in named if each.outcomes(layer) == DECLINED and each.is_first_choice
        )
        if "forward" not in variants:
            yield False, "its class's forward has been replaced"
            return
        if fused:
            yield True, "; ".join(fused)
        if declined:
            yield False, f"{'; '.join(declined)}: {_DECLINED}"
        if is_notable and not fused and not declined:
            yield False, "no pattern matches its code in this mode"
    elif kit.keeps_class(stock) or is_changed(layer):
        if is_notable and not kit.is_plain(layer, stock):
            yield False, "it has a hook or another forward, so the layer round it must call it"
        elif is_notable:
            yield False, "no pattern matches it together with what is next to it"
    else:
        try:
            if fused_class(kit, layer, stock, have_nothing) is not None:
                yield False, _NOT_OPTIMISED
            elif is_notable:
                yield False, "no pattern matches its code"
        except Unreadable as reason:
            if is_notable or list(kit.children(layer)):
                yield False, f"its forward {reason}"
