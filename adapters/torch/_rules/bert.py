"""One product for q, k and v, in BERT's attention and every copy of it, and lightop's attention where it is faster."""

import ast
import contextlib
import copy
import functools
import importlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lightop._core.break_evens import ALWAYS, NEVER, break_evens
from lightop._fuse import source
from lightop._ops.mlp.linears import if_faster
from lightop.torch._kit import KIT

from .common.probes import Case, call, noise
from .common.rule import Rule, fused_form
from .common.support import has_kernels

_PROJECTIONS = ("query", "key", "value")
_PLAIN = (Tensor, torch.nn.Parameter)
_JOINS_IN_EVALUATION, _JOINS_IN_TRAINING = break_evens("joined_projections", "torch")
# An attention function that a user has registered must be given the layer itself.
_IMPLEMENTATIONS = (None, "eager", "sdpa", "flex_attention", "flash_attention_2", "flash_attention_3")


class JoinedProjections:
    """Joining the weights on each call pays in backward, which is left one of each product and sum instead of three."""

    takes_band_masks = True
    routed: Any = None  # gives the layer as the stock code must see it to call lightop's attention

    def objection(self: Any) -> str | None:
        for name in _PROJECTIONS:
            layer = self._modules.get(name)
            if type(layer) is torch.nn.Linear and not (_has_plain(layer, "weight") and _has_plain(layer, "bias")):
                return "its projections lack a bias, or hold a tensor subclass"
        return None

    def forward(self: Any, hidden_states: Tensor, *arguments: Any, **options: Any) -> Any:
        on_cpu, on_gpu = _JOINS_IN_TRAINING if torch.is_grad_enabled() else _JOINS_IN_EVALUATION
        tokens = on_gpu if hidden_states.is_cuda else on_cpu  # for each channel
        # A trace must not depend on a size that does not matter.
        pays = tokens == ALWAYS or (tokens != NEVER and hidden_states.numel() >= tokens * self.query.in_features**2)
        joins = pays and self.config._attn_implementation in _IMPLEMENTATIONS
        layer = _Projected(self, hidden_states) if joins else self
        layer = layer if self.routed is None else self.routed(layer)
        return self._lightop_rule.stock.forward(layer, hidden_states, *arguments, **options)


def _has_plain(layer: Any, name: str) -> bool:
    """A module finds its parameters only after Python's own search has failed, which is slow."""
    return type(layer._parameters[name] if name in layer._parameters else getattr(layer, name)) in _PLAIN


class _Projected:
    """The layer, with its three projections of `x` made already."""

    def __init__(self, layer: Any, x: Tensor) -> None:
        parts = layer.query, layer.key, layer.value
        self._layer, self._x, self._results = layer, x, _by_one_op(x, parts) or _by_one_product(x, parts)

    def query(self, x: Tensor) -> Any:
        return self._results[0] if x is self._x else self._layer.query(x)

    def key(self, x: Tensor) -> Any:
        return self._results[1] if x is self._x else self._layer.key(x)

    def value(self, x: Tensor) -> Any:
        return self._results[2] if x is self._x else self._layer.value(x)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)


def _by_one_op(x: Tensor, parts: tuple[Any, ...]) -> Any:
    parameters = [each for part in parts for each in (part.weight, part.bias)]
    if type(x) is not Tensor or not has_kernels(x, *parameters):
        return None
    return if_faster(KIT.product_dtype(x, x.dtype), x, parameters, [False] * len(parts))


def _by_one_product(x: Tensor, parts: tuple[Any, ...]) -> Any:
    weights = [part.weight for part in parts]
    joined = torch.nn.functional.linear(x, torch.cat(weights), torch.cat([part.bias for part in parts]))
    return joined.split([weight.shape[0] for weight in weights], -1)


def add_rule(stock: Any, layer: Any) -> None:
    """Does nothing unless the class is such an attention, made from a configuration of transformers'."""
    config = getattr(layer, "config", None)
    has_biases = all(getattr(layer._modules[name], "bias", None) is not None for name in _PROJECTIONS)
    projects = _projects_its_input(inspect.unwrap(stock.forward), frozenset(layer._modules).difference(_PROJECTIONS))
    if has_biases and hasattr(config, "_attn_implementation") and projects:
        probe = functools.partial(_probe, stock, copy.deepcopy(config))
        parts = dict.fromkeys(_PROJECTIONS, (torch.nn.Linear,))
        fused = fused_form(JoinedProjections, stock)
        forward = inspect.unwrap(stock.forward).__code__
        if "ALL_ATTENTION_FUNCTIONS" in forward.co_names and "sdpa" not in forward.co_consts:
            with contextlib.suppress(ImportError):  # an earlier release
                fused.routed = importlib.import_module(".transformers_attention", __package__).Routed.if_sdpa
        Rule(fused, "one product for q, k and v", probe, parts, passes_on=True)


@functools.cache
def _projects_its_input(forward: Any, other_parts: frozenset[str]) -> bool:
    """Whether it calls each projection on its first argument and for nothing else, and only reads its layer.

    No other part may come before one, since that part's hook could change it.
    """
    try:
        tree = source.tree_of(forward)
    except (source.Unreadable, AttributeError):
        return False
    code = forward.__code__
    if code.co_varnames[:2] != ("self", "hidden_states") or code.co_freevars or source.stored_attributes(code):
        return False
    reads = [each for each in ast.walk(tree) if isinstance(each, ast.Attribute) and ast.unparse(each.value) == "self"]
    last = max((each.lineno for each in reads if each.attr in _PROJECTIONS), default=0)
    if any(each.attr in other_parts and each.lineno <= last for each in reads):
        return False
    texts = [ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Call | ast.Attribute)]
    return all(texts.count(f"self.{name}") == texts.count(f"self.{name}(hidden_states)") == 1 for name in _PROJECTIONS)


def _probe(stock: Any, config: Any) -> Iterator[Case]:
    config.hidden_size, config.num_attention_heads, config.attention_probs_dropout_prob = 8, 2, 0.0
    for implementation in ("eager", "sdpa"):
        config._attn_implementation = implementation
        yield call(stock(config).eval(), noise(4, 9, 8))
