"""What the recogniser knows of PyTorch. torch.compile traces all that a fused layer calls."""

import contextlib
import importlib
import inspect
import itertools
import sys
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.fx._symbolic_trace import is_fx_symbolic_tracing
from torch.nn.modules import module as _module

from lightop._core.abi import dtype_name
from lightop._core.break_evens import break_evens
from lightop._core.patterns import Node, op
from lightop._core.quantized_rows import row_dtype_of
from lightop._fuse import vocabulary as means
from lightop._fuse.attempts import DECLINED, RAN, TRUSTED
from lightop._fuse.kit import Kit, Watch
from lightop._fuse.program import StandIn
from lightop._fuse.rules import Swap, become, qualified_name

from . import _backend, _eager, _late_biases, _registries, _weight_casts
from ._backend.calls import FLOATS
from ._backend.native import replaying
from ._padded_linear import padded_linear
from ._rules import find_stand_in, find_swap
from ._rules.common.joined import joined_projection
from ._rules.common.support import has_kernels


def _rms_norm(x: Node, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Node:
    # PyTorch reads None as the epsilon of the type that it computes in.
    return means.rms_norm(x, normalized_shape, weight, torch.finfo(torch.float32).eps if means.is_none(eps) else eps)


def _batch_norm(
    x: Node,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: Any = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Node:
    return means.stateful(
        op("batch_norm", x, running_mean, running_var, weight, bias, training, momentum, eps), training
    )


def _attention(
    query: Node,
    key: Node,
    value: Node,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: Any = False,
    *,
    scale: Any = None,
    enable_gqa: Any = False,
) -> Node:
    return op("attention", query, key, value, attn_mask, dropout_p, True, is_causal, scale, enable_gqa, "BHSD")


def _cross_entropy(
    input: Node,
    target: Node,
    weight: Any = None,
    size_average: Any = None,
    ignore_index: Any = -100,
    reduce: Any = None,
    reduction: Any = "mean",
    label_smoothing: Any = 0.0,
) -> Node:
    means.require(means.is_none(size_average) and means.is_none(reduce))
    return means.cross_entropy(input, target, weight, ignore_index, reduction, label_smoothing)


def _drawn(name: str) -> means.Meaning:
    return lambda size, dtype=None, device=None: op(name, size)


def _has_no_hub_kernel(wrapper: Any, caller: Any) -> bool:
    """A layer has its own copy of each wrapper that it calls, whose forward is what `kernelize` replaces."""
    copies = caller.__dict__.get("_kernel_funcs", {}).values()
    return all([KIT.is_plain(each, type(each)) for each in (wrapper, *copies)])


_LONE_ACTIVATIONS = {
    name: {dtype: break_evens(name, "torch", dtype=dtype_name(dtype)) for dtype in FLOATS}
    for name in ("lone_activation", "lone_sigmoid")
}
_ACTIVATIONS = (
    nn.ReLU,
    nn.ReLU6,
    nn.LeakyReLU,
    nn.SiLU,
    nn.GELU,
    nn.CELU,
    nn.Hardswish,
    nn.Hardsigmoid,
    nn.Mish,
    nn.ELU,
    nn.Softplus,
)

# While `generate` captures a step, this takes the place of `Kit.embedded`.
EMBEDDER: ContextVar[Callable[..., Any] | None] = ContextVar("embedder", default=None)


class TorchKit(Kit):
    Layer, LAYER_NAME = nn.Module, "torch.nn.Module"
    SEQUENCES, CHILDREN = (nn.Sequential, nn.ModuleList), "_modules"
    UNIQUE_ATTRIBUTES = ("layer_idx",)  # a place in the cache, which would set the first layer apart
    KEPT_CLASSES = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.Linear, nn.Dropout, *_ACTIVATIONS)
    STATELESS = (nn.CrossEntropyLoss,)
    CONSTANT_FUNCTIONS = (torch.jit.is_scripting,)
    MATMULS = (F.linear, torch.addmm, torch.matmul, torch.mm, torch.bmm)
    SHOWS_STOCK_SOURCE = True
    FUNCTION_COMPARISON = "=="  # torch.compile of 2.11 cannot ask `is` of an operator

    def __init__(self) -> None:
        super().__init__(torch, _backend)
        self.expand(F.linear, _late_biases.linear)
        self.expand(torch.addmm, _late_biases.addmm)
        for convolve in (F.conv1d, F.conv2d, F.conv3d):
            self.expand(convolve, _late_biases.convolution(convolve))
        self.define(
            {getattr(F, name): means.activation(name) for name in ("relu", "relu6", "silu", "hardswish", "mish")}
        )
        self.define(
            {
                F.linear: lambda input, weight, bias=None: means.linear(input, weight, bias, False),
                _late_biases.product: lambda x, weight, bias: means.product(x, weight, bias, False),
                _late_biases.matrix_product: lambda bias, x, weight: means.product(x, weight, bias, True),
                _late_biases.add_bias: lambda y, bias: op("add_bias", y, bias),
                _late_biases.convolved: lambda convolve, x, *others: op("convolution", x),
                _late_biases.add_channel_bias: lambda y, bias: op("add_channel_bias", y, bias),
                F.sigmoid: means.OPERATORS["sigmoid"],
                F.tanh: means.OPERATORS["tanh"],
                F.gelu: means.gelu,
                F.hardtanh: means.hardtanh,
                F.hardsigmoid: lambda x, inplace=False: means.in_place(op("hardsigmoid", x, 1 / 6), x, inplace),
                F.leaky_relu: lambda x, negative_slope=0.01, inplace=False: means.in_place(
                    op("leaky_relu", x, negative_slope), x, inplace
                ),
                F.celu: lambda x, alpha=1.0, inplace=False: means.in_place(op("celu", x, alpha), x, inplace),
                F.elu: means.elu,
                F.softplus: means.softplus,
                F.normalize: means.normalize,
                torch.linalg.vector_norm: lambda x, ord=2, dim=None, keepdim=False: means.OPERATORS["norm"](
                    x, ord, dim, keepdim
                ),
                F.dropout: means.dropout,
                F.glu: means.glu,
                F.softmax: means.softmax,
                F.cross_entropy: _cross_entropy,
                torch.gather: means.gather,
                F.scaled_dot_product_attention: _attention,
                F.layer_norm: means.layer_norm,
                F.rms_norm: _rms_norm,
                torch.rms_norm: _rms_norm,
                F.group_norm: means.group_norm,
                F.batch_norm: _batch_norm,
                torch.view_as_complex: lambda x: op("as_complex", x),
                torch.view_as_real: lambda x: op("as_real", x),
                torch.rand: _drawn("rand"),
                torch.empty: _drawn("empty"),
            }
        )

    def keeps_class(self, cls: type) -> bool:
        return super().keeps_class(cls) or _registries.needs_exact_class(cls)

    def function_behind(self, layer: Any) -> Any:
        """Hugging Face's `kernels` makes a layer of each function that a kernel from its hub may replace."""
        forward = type(layer).forward
        if not hasattr(layer, "kernel_layer_name") or not forward.__module__.startswith("kernels."):
            return None
        function = inspect.getclosurevars(forward).nonlocals.get("func")
        return function and (function, _has_no_hub_kernel)

    def announce(self, fused: type, stock: type) -> None:
        _registries.add_like(fused, stock)

    def own_classes(self, stock: type) -> list[type]:
        # PEFT's classes, and a whole Hugging Face model's bases, have hundreds of methods that load and save.
        is_whole = hasattr(stock, "save_pretrained")
        classes = [cls for cls in super().own_classes(stock) if not cls.__module__.startswith("peft.")]
        return [cls for cls in classes if not is_whole or "forward" in vars(cls)]

    def dtype_and_device(self, layer: Any, model: Any) -> tuple[object, object]:
        floats = (p for p in itertools.chain(layer.parameters(), model.parameters()) if p.is_floating_point())
        parameter = next(floats, torch.empty(0))
        # A model on the meta device has yet to choose one.
        return parameter.dtype, "cpu" if parameter.is_meta else parameter.device

    def find_rule(self, stock: type, layer: Any) -> Swap | str | None:
        return find_swap(stock, layer)

    def member_meaning(self, owner: Any, name: str) -> means.Meaning | None:
        if name != "loss_function" or not hasattr(owner, "save_pretrained") or "transformers" not in sys.modules:
            return None
        with contextlib.suppress(ImportError, AttributeError):  # in another release
            return importlib.import_module("._rules.transformers_loss", __package__).meaning_of_loss(owner)  # type: ignore[no-any-return]
        return None

    def stand_in_for(self, layer: Any, function: Any, value: Any) -> StandIn | None:
        return find_stand_in(layer, function, value)

    @contextlib.contextmanager
    def unwrapped(self, model: Any) -> Iterator[None]:
        """`fully_shard` gives a module a class made of a mixin and the module's own. Fused classes go beneath it."""
        sharded = [
            (layer, type(layer))
            for layer in model.modules()
            if len(type(layer).__bases__) == 2 and type(layer).__bases__[0].__name__ == "FSDPModule"
        ]
        for layer, wrapper in sharded:
            become(wrapper.__bases__[1])(layer)
        try:
            yield
        finally:
            for layer, wrapper in sharded:
                mixin, before = wrapper.__bases__
                now = type(layer)
                members = {name: value for name, value in vars(wrapper).items() if name != "forward"}
                become(wrapper if now is before else type(wrapper.__name__, (mixin, now), members))(layer)

    def made_by_lookup(self, table: Any, key: Any) -> Any:
        if qualified_name(type(table)) != "transformers.activations.ClassInstantier" or key not in table:
            return None
        return None if (layer := table[key]).state_dict() else layer

    hastened = staticmethod(_eager.hastened)

    def replaying(self, attempt: Any) -> Any:
        return replaying(attempt, attempt.history, RAN | TRUSTED, DECLINED)

    def code_dtypes_in(self, layer: Any) -> frozenset[str]:
        return frozenset(filter(None, map(row_dtype_of, layer.modules())))

    def options_read_by(self, wrapper: Any) -> list[str] | None:
        module = getattr(wrapper, "__globals__", {}).get("__name__")
        if module == "transformers.utils.deprecation":
            old_name = inspect.getclosurevars(wrapper).nonlocals.get("old_name")
            return [old_name] if old_name else None
        checkpoints = module == "transformers.modeling_layers" and "gradient_checkpointing" in wrapper.__code__.co_names
        return [] if checkpoints else None

    def wraps_calls(self, layer: Any) -> bool:
        return bool(layer._compiled_call_impl or (layer.training and getattr(layer, "gradient_checkpointing", False)))

    def has_hooks(self, layer: Any) -> bool:
        return bool(
            layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks
        )

    def is_plain(self, layer: Any, stock: type) -> bool:
        return Kit.is_plain(self, layer, stock) if is_dynamo_compiling() else bool(_eager.is_plain(layer, stock))

    def has_global_hooks(self) -> bool:
        return bool(
            _module._global_forward_hooks
            or _module._global_forward_pre_hooks
            or _module._global_backward_hooks
            or _module._global_backward_pre_hooks
        )

    def is_watched(self) -> bool:
        if self.has_global_hooks():
            return True
        # The question about ONNX is slow, and its other exporter traces.
        if torch._C._are_functorch_transforms_active() or (is_compiling() and torch.onnx.is_in_onnx_export()):
            return True
        return not is_dynamo_compiling() and (torch._C._is_tracing() or is_fx_symbolic_tracing())

    is_traced = staticmethod(is_compiling)

    def may_have_tangents(self) -> bool:
        return forward_ad._current_level >= 0

    def embedded(self, function: Callable[..., Any], *tensors: Any, **options: Any) -> Any:
        embedder = None if is_compiling() else EMBEDDER.get()
        return function(*tensors, **options) if embedder is None else embedder(function, *tensors, **options)

    def lowers_weights(self) -> bool:
        if is_dynamo_compiling() or not torch._C._is_any_autocast_enabled():
            return False
        return torch.is_grad_enabled() and not is_compiling() and not self.is_watched()

    call_with_weights_lowered = staticmethod(_weight_casts.call_with_weights_lowered)

    def can_read_again(self) -> bool:
        return not is_compiling()

    takes = staticmethod(has_kernels)
    joined_projection = staticmethod(joined_projection)
    padded_linear = staticmethod(padded_linear)

    def are_plain(self, *tensors: Any) -> bool:
        return all([type(each) in (Tensor, nn.Parameter) and each.layout == torch.strided for each in tensors])

    def pays(self, fusion: str, layer: Any, x: Tensor) -> bool:
        if fusion in _LONE_ACTIVATIONS:  # torch.compile would fuse it with its neighbours
            return not is_compiling() and x.numel() >= _LONE_ACTIVATIONS[fusion][x.dtype][layer.training][x.is_cuda]
        return True

    def can_spare_gradients(self, layer: Any, *tensors: Any) -> bool:
        return True

    def may_be_written(self, value: Any) -> bool:
        return super().may_be_written(value) and not isinstance(value, nn.Parameter)

    def watch(self, tensor: Tensor, kept: Any) -> Watch:
        if tensor.is_inference():  # it has no version, and backward may not keep it
            return Watch(lambda: True)
        alias, version, reference = tensor.detach(), tensor._version, weakref.ref(kept)
        if type(alias) is Tensor and alias.layout is torch.strided and not alias.is_nested:
            alias.data = alias.new_empty(0)  # it goes on sharing the version, and lets the memory go
        return Watch(lambda: alias._version != version, lambda: reference() is not None)

    def has_saving_hooks(self) -> bool:
        return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None

    def checkpoint(self) -> Any:
        pack, _ = torch._C._autograd._top_saved_tensors_default_hooks(False) or (None, None)
        return pack if getattr(pack, "__module__", None) == "torch.utils.checkpoint" else None

    def may_overlap(self, tensor: Any, other: Any) -> bool:
        if is_dynamo_compiling() or not isinstance(tensor, Tensor):
            return tensor is other
        return bool(torch._C._is_alias_of(tensor, other))  # type: ignore[attr-defined]

    def is_permuted(self, x: Tensor) -> bool:
        if x.is_contiguous():
            return False
        strides = [stride for stride, extent in zip(x.stride(), x.shape, strict=True) if extent > 1 and stride > 0]
        return any([inner > outer for outer, inner in itertools.pairwise(strides)])

    def memory_order(self, x: Tensor) -> list[int]:
        """Its axes, from the outermost."""
        order: list[int] = []
        for axis in range(x.dim()):  # Dynamo cannot sort symbolic strides
            order.insert(sum([1 if x.stride(other) >= x.stride(axis) else 0 for other in order]), axis)
        return order


KIT = TorchKit()
