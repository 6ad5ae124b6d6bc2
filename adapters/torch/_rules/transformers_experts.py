"""`fused_experts` in place of any experts that transformers runs through its `ExpertsInterface`.

Those share their parameters' names and their arithmetic, but for the gate. Which gate a layer has is found by running
it beside each that the op offers.
"""

import copy
import functools
import inspect
import itertools
import weakref
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from transformers.integrations import moe

from lightop._fuse.kit import stock_class
from lightop._ops.mlp import experts, verdicts
from lightop._ops.mlp.declarations import SUFFIXES
from lightop.torch import _backend
from lightop.torch._kit import KIT

from .common.probes import Case, call, noise
from .common.rule import Rule, fused_form

# An implementation that a user has chosen for its own kernels, or has registered, must be given the layer.
_IMPLEMENTATIONS = (None, "eager", "auto", "grouped_mm", "batched_mm")
_ACTS = ("silu", "gelu", "gelu_tanh", "quick_gelu", "relu", "squared_relu")
_SCALARS = (bool, int, float, str, type(None))
_MODULE_NAMES = frozenset(dir(nn.Module()))
_PROBED_EXPERTS, _PROBED_INNER = 3, 8


class _Kind:
    """What is known of a stock class."""

    def __init__(self, stock: Any, layer: Any) -> None:
        self.argument_names = tuple(inspect.signature(stock.forward).parameters)[1:]
        self.gate_reads = tuple(n for n in inspect.unwrap(stock._apply_gate).__code__.co_names if hasattr(layer, n))
        self.gates: dict[tuple[Any, ...], dict[str, Any] | None] = {}  # by what the layer has under those names


_KINDS: dict[type, _Kind] = {}
_setting_names: list[str] = []  # of any activation so far, since PyTorch 2.11 cannot trace a layer's __dict__
_probes: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


class FloatExperts:
    def objection(self: Any) -> str | None:
        if self.config._experts_implementation not in _IMPLEMENTATIONS:
            return f"it is set to use {self.config._experts_implementation}"
        if not all([KIT.is_plain(part, type(part)) for part in self._modules.values() if part is not None]):
            return "its activation has a hook or another forward"
        return "its gate is none that fused_experts has" if _gate_of(self) is None else None

    def forward(self: Any, *arguments: Any, **options: Any) -> Any:
        given: list[Any] = [
            *arguments,
            *[options.get(name) for name in _KINDS[self._lightop_rule.stock].argument_names[len(arguments) :]],
        ]
        y = _fused(self, *given) if len(arguments) + len(options) == len(given) == 3 else None
        return self._lightop_rule.stock.forward(self, *arguments, **options) if y is None else y


def _fused(layer: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor | None:
    b1, b2 = (layer.gate_up_proj_bias, layer.down_proj_bias) if layer.has_bias else (None, None)
    w1, w2, gate = layer.gate_up_proj, layer.down_proj, _gate_of(layer)
    if gate is None or not KIT.takes(x, w1, w2, weights) or not KIT.are_plain(x, w1, w2, weights, ids):
        return None
    dtype, layout = _backend.autocast_operand_dtype("matmul", x), "in_out" if layer.is_transposed else "out_in"
    if dtype is None and (w1.dtype != x.dtype or w2.dtype != x.dtype):
        return None
    tensors = x, w1, w2, weights, ids, b1, b2
    if not verdicts.is_fast("float_experts" + SUFFIXES[layout], tensors, dtype or x.dtype) and (
        is_compiling() or layer not in _probes
    ):
        return None
    ids = ids.masked_fill(ids == w1.shape[0], -1)  # transformers' id for no expert
    options = experts.Options(b1, b2, weight_layout=layout, **gate)
    y: Tensor = experts.float_experts(KIT.cast(x, dtype or x.dtype), w1, w2, weights, ids, options)
    return KIT.cast(y, x.dtype)


def _gate_of(layer: Any) -> dict[str, Any] | None:
    """Its options of `fused_experts`."""
    kind = _KINDS[layer._lightop_rule.stock if hasattr(layer, "_lightop_rule") else stock_class(type(layer))]
    key = type(layer)._apply_gate, *[_setting(getattr(layer, name, None)) for name in kind.gate_reads]
    if key not in kind.gates and not is_compiling():
        # A new thread is outside the caller's autocast, default device and tracers.
        with ThreadPoolExecutor(1) as thread:
            kind.gates[key] = thread.submit(_matching_gate, layer, key).result()
    return kind.gates.get(key)


def _setting(value: Any) -> Any:
    if isinstance(value, nn.Module):
        if not is_compiling():
            _setting_names.extend(sorted(_readable_names(value).difference(_setting_names)))
        own = [_setting(getattr(value, name)) for name in _setting_names if hasattr(value, name)]
        has_state = bool(value._parameters or value._buffers or value._modules) or any([each is ... for each in own])
        # The activation may be fused after its layer, and a compiled call cannot probe the gate again.
        return stock_class(type(value)), has_state, *own
    if isinstance(value, functools.partial):  # Dynamo cannot guard on a key that holds one
        own = [_setting(each) for each in (value.func, *value.args, *value.keywords.values())]
        return functools.partial, any([each is ... for each in own]), *value.keywords, *own
    return value if isinstance(value, _SCALARS) or callable(value) else ...


def _readable_names(activation: nn.Module) -> set[str]:
    return {name for name in vars(activation) if name not in _MODULE_NAMES} | _defaults(stock_class(type(activation)))


@functools.cache
def _defaults(stock: Any) -> set[str]:
    """What a layer may be given before its next compiled call: its class's scalars, and names for `getattr`."""
    scalars = [name for name in dir(stock) if isinstance(inspect.getattr_static(stock, name), _SCALARS)]
    code = getattr(inspect.unwrap(inspect.getattr_static(stock, "forward")), "__code__", None)
    texts = [each for each in code.co_consts if isinstance(each, str)] if code else []
    return {name for name in (*scalars, *texts) if name.isidentifier() and name not in _MODULE_NAMES}


def _matching_gate(layer: Any, settings: tuple[Any, ...]) -> dict[str, Any] | None:
    # A tensor, or a layer with state, could change the gate unseen.
    if any(each is ... or (isinstance(each, tuple) and each[1]) for each in settings):
        return None
    sizes = torch.logspace(-2, 5, 64, dtype=torch.float32)
    order = torch.randperm(16 * len(sizes), generator=torch.Generator().manual_seed(0))
    pre = torch.cat([sizes, -sizes]).repeat(8)[order].reshape(-1, 2 * _PROBED_INNER).double()
    try:
        wanted = layer._apply_gate(pre.clone())
    except (RuntimeError, TypeError, ValueError):
        return None
    limits = [None, *(each for each in settings if type(each) in (int, float) and 0 < each < torch.inf)]
    for act, limit, up_offset, interleaved in itertools.product(_ACTS, limits, (0.0, 1.0), (False, True)):
        gate = {"act": act, "limit": limit, "up_offset": up_offset, "interleaved": interleaved}
        got = experts.gate_formula(_backend.stock, pre, experts.Options(**gate))
        if got.shape == wanted.shape and torch.allclose(got, wanted.double(), rtol=1e-5, atol=1e-7):
            return gate
    return None


def add_rule(stock: Any, layer: Any) -> None:
    """Does nothing unless the layer has the interface's gated experts and no step beyond them, and the op can win."""
    names = {"gate_up_proj", "down_proj"} | ({"gate_up_proj_bias", "down_proj_bias"} if layer.has_bias else set())
    is_plain_block = set(KIT.parameter_names(layer)) == names and not getattr(layer, "has_post_expert_norm", False)
    if not is_plain_block or not verdicts.has_fast_kernels():
        return
    fused, _KINDS[stock] = fused_form(FloatExperts, stock), _Kind(stock, layer)
    reads = [(stock, "_apply_gate"), (moe, "grouped_mm_experts_forward")]
    Rule(fused, "fused experts", functools.partial(_probe, _tiny_twin(stock, layer)), reads=reads, passes_on=True)


def _tiny_twin(stock: Any, layer: Any) -> Any:
    """With the layer's settings and its width, on the meta device."""
    twin = stock.__new__(stock)
    nn.Module.__init__(twin)
    vars(twin).update(
        {name: value for name, value in vars(layer).items() if name not in vars(twin) and name != "forward"}
    )
    twin.config, twin.num_experts = copy.deepcopy(layer.config), _PROBED_EXPERTS
    twin._modules.update(copy.deepcopy(layer._modules))
    width = layer.down_proj.shape[2 if layer.is_transposed else 1]
    for name, outs, ins in (("gate_up_proj", 2 * _PROBED_INNER, width), ("down_proj", width, _PROBED_INNER)):
        shapes = {name: (ins, outs) if layer.is_transposed else (outs, ins)} | (
            {f"{name}_bias": (outs,)} if layer.has_bias else {}
        )
        for own, shape in shapes.items():
            setattr(twin, own, nn.Parameter(torch.empty(_PROBED_EXPERTS, *shape, device="meta")))
    return twin


def _probe(twin: Any) -> Iterator[Case]:
    ids = torch.tensor([[0, 2], [2, 1], [1, 0], [2, 0]])
    for implementation in ("eager", "batched_mm"):
        layer = copy.deepcopy(twin)
        layer.config._experts_implementation = implementation
        _probes.add(layer)
        x = noise(len(ids), layer.down_proj.shape[2 if layer.is_transposed else 1]) * 16
        yield call(layer, x, ids, noise(*ids.shape))
