"""`optimize` and `restore`, for any framework's kit."""

import fnmatch
import warnings
from collections.abc import Iterable
from types import MethodType
from typing import Any

from lightop import teller
from lightop._core.abi import device_kind
from lightop._core.patterns import DROPS_LOGITS
from lightop._ops.cross_entropy.patterns import WITHOUT_LOGITS

from .classes import fused_class, variants_in_force
from .kit import EXCLUDED, HAS_CUDA_KERNELS, METHODS, Kit, stock_class
from .layers import has_rules_class, is_changed, layers_of, original_class, rule_for
from .logits import set_dropping
from .pickling import pickle_as_stock
from .report import explain
from .rules import Swap, become
from .source import Unreadable

Exclusions = Iterable[str | type] | str | type


def optimize(kit: Kit, model: Any, verbose: bool, exclude: Exclusions, keep_logits: bool) -> None:
    layers = layers_of(kit, "optimize", model)
    excluded = excluded_layers(kit, "optimize", layers, exclude)
    if not HAS_CUDA_KERNELS and any(
        device_kind(kit.dtype_and_device(layer, model)[1]) == "cuda" for _, layer in layers
    ):
        reason = teller.layernorm([None], dtype="float32", device="cuda").reason
        warnings.warn(f"lightop.optimize leaves the layers on the GPU as they are: {reason}", stacklevel=3)
    with kit.unwrapped(model):
        for _, layer in layers:
            vars(layer).pop(EXCLUDED, None)
            set_dropping(layer, not keep_logits and id(layer) not in excluded)
            if id(layer) in excluded:
                _unfuse(kit, layer)
                vars(layer)[EXCLUDED] = True
        wanted = [layer for _, layer in layers if id(layer) not in excluded]
        # Rules come first, since a recognised layer's code depends on which classes its parts have. So may a rule.
        for layer in reversed(wanted):
            _follow_rule(kit, layer)
        have_nothing: set[Any] = set()
        for layer in wanted:
            _recognise(kit, layer, have_nothing)
        found = any(is_changed(layer) or _has_rule_applied(kit, layer) for layer in wanted)
        drops_logits = any(map(_drops_logits, wanted))
    if verbose:
        print(explain(kit, model))
    if not found:
        message = "lightop.optimize found nothing to fuse in this model. `explain(model)` says what it left, and why"
        warnings.warn(message, stacklevel=3)
    elif not keep_logits and not drops_logits:
        message = "lightop.optimize keeps the logits: it found no plain linear head that only a cross-entropy reads"
        warnings.warn(message, stacklevel=3)


def restore(kit: Kit, model: Any) -> None:
    layers = layers_of(kit, "restore", model)
    with kit.unwrapped(model):
        for _, layer in layers:
            _unfuse(kit, layer)
            vars(layer).pop(EXCLUDED, None)
            set_dropping(layer, False)


def fuse_again(kit: Kit, layer: Any) -> None:
    """For the copy of a layer that was fused. It stays stock if its library's code has changed since."""
    rule = rule_for(kit, layer)
    if isinstance(rule, Swap) and (rule.is_applied(layer) or rule.objection_to(layer) is None):
        _apply(kit, rule, layer)
    _recognise(kit, layer, set())


def follow_new_part(kit: Kit, part: Any, holders: Iterable[Any], parts_are_quantised: bool = False) -> None:
    """For a part that takes another's place in an optimised model. torch.compile could not read its holders again.

    If their `parts_are_quantised` now, even those whose code still holds may have more to fuse.
    """
    _follow_rule(kit, part)
    for layer in holders:
        methods = vars(type(layer)).get(METHODS, {}).values()
        may_gain = bool(methods) and parts_are_quantised and bool(kit.code_dtypes_in(layer))
        if may_gain or not all(any(variant.holds(layer) for variant in method.variants) for method in methods):
            _recognise(kit, layer, set())


def excluded_layers(kit: Kit, caller: str, layers: list[tuple[str, Any]], exclude: Exclusions) -> set[int]:
    """The ids of the layers that it names, and of all beneath them."""
    excluded: set[int] = set()
    for each in [exclude] if isinstance(exclude, str | type) else exclude:
        if isinstance(each, str):
            named = [layer for name, layer in layers if name == each or fnmatch.fnmatchcase(name, each)]
            if not named:
                raise ValueError(f"lightop.{caller}: exclude has {each!r}, which names no layer of the model")
        elif isinstance(each, type):
            named = [layer for _, layer in layers if isinstance(layer, each)]
        else:
            raise TypeError(
                f"lightop.{caller}: exclude must hold names, patterns or classes, got {type(each).__name__}"
            )
        excluded |= {id(part) for layer in named for _, part in kit.named_layers(layer)}
    return excluded


def _drops_logits(layer: Any) -> bool:
    if DROPS_LOGITS not in vars(layer) or stock_class(type(layer)) is type(layer):
        return False
    return any(each.name == WITHOUT_LOGITS for variant in variants_in_force(layer).values() for each in variant.fusions)


def _follow_rule(kit: Kit, layer: Any) -> None:
    rule = rule_for(kit, layer)
    if not isinstance(rule, Swap):
        return
    is_applied, suits = has_rules_class(layer) or rule.is_applied(layer), rule.objection_to(layer) is None
    if is_applied != suits:
        _unfuse(kit, layer)
        if suits:
            _apply(kit, rule, layer)


def _has_rule_applied(kit: Kit, layer: Any) -> bool:
    return isinstance(rule := rule_for(kit, layer), Swap) and rule.is_applied(layer)


def _apply(kit: Kit, rule: Swap, layer: Any) -> None:
    stock = type(layer)
    rule.apply(layer)
    if type(layer) is not stock:
        pickle_as_stock(type(layer), stock)
        kit.announce(type(layer), stock)
        _rebind_forward(layer, stock)


def _recognise(kit: Kit, layer: Any, have_nothing: set[Any]) -> None:
    stock = stock_class(type(layer))
    if stock.__module__.startswith("lightop.") or kit.keeps_class(stock):
        return
    try:
        fused = fused_class(kit, layer, stock, have_nothing)
    except Unreadable:
        fused = None
    if (fused or stock) is not (old := type(layer)):
        become(fused or stock)(layer)
        _rebind_forward(layer, old)


def _unfuse(kit: Kit, layer: Any) -> None:
    if isinstance(rule := rule_for(kit, layer), Swap):
        rule.undo(layer)
    if is_changed(layer):
        old = type(layer)
        become(original_class(layer))(layer)
        _rebind_forward(layer, old)


def _rebind_forward(layer: Any, old: Any) -> None:
    """accelerate's hooks keep the layer's bound forward in an attribute, and call that."""
    new: Any = type(layer)
    for name, value in vars(layer).items():
        if isinstance(value, MethodType) and value.__self__ is layer and value.__func__ is old.forward:
            vars(layer)[name] = MethodType(new.forward, layer)
