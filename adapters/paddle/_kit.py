"""What the recogniser knows of Paddle."""

import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.base.dygraph.base import in_to_static_mode, to_static_mode_guard
from paddle.jit.dy2static.parameter_recorder import _global_parameter_recorder

from lightop._core.patterns import Node, op
from lightop._fuse import vocabulary as means
from lightop._fuse.kit import Kit, Watch
from lightop._fuse.rules import Swap

from . import _backend, _saving_hooks
from ._rules import payoff
from ._rules.transformer import SWAPS


def _product(x: Any, weight: Any, bias: Any, *, late: bool = True) -> tuple[Any, Any]:
    """A linear layer's result, and a bias that is still to be added."""
    if not late:
        return F.linear(x, weight, bias), None
    y = paddle.matmul(x, weight)
    return y, bias if bias.dtype == y.dtype else bias.astype(y.dtype)


def _add_bias(y: Any, bias: Any) -> Any:
    return y if bias is None else y + bias


def _linear(x: Any, weight: Any, bias: Any = None, name: Any = None) -> Any:
    if bias is None:
        return F.linear(x, weight)
    y, late_bias = _product(x, weight, bias)
    return _add_bias(y, late_bias)


def _dropout(
    x: Node,
    p: Any = 0.5,
    axis: Any = None,
    training: Any = True,
    inplace: Any = False,
    mode: Any = "upscale_in_train",
    name: Any = None,
) -> Node:
    means.require(means.known(axis) is None and means.known(mode) == "upscale_in_train")
    return means.dropout(x, p, training, inplace)


def _layer_norm(
    x: Node, normalized_shape: Any, weight: Any = None, bias: Any = None, epsilon: Any = 1e-5, name: Any = None
) -> Node:
    return means.layer_norm(x, normalized_shape, weight, bias, epsilon)


def _group_norm(
    x: Node,
    num_groups: Any,
    epsilon: Any = 1e-5,
    weight: Any = None,
    bias: Any = None,
    data_format: Any = "NCHW",
    name: Any = None,
) -> Node:
    means.require(means.known(data_format) in ("NCHW", "NHWC"))
    return means.group_norm(x, num_groups, weight, bias, epsilon, data_format)


def _batch_norm(read: Callable[[str], Any], x: Node) -> Node:
    updates = means.known(read("training")) or means.known(read("_use_global_stats")) is False
    return means.stateful(op("batch_norm_layer", x, read("self")), updates)


def _swiglu(x: Node, y: Any = None, name: Any = None) -> Node:
    means.require(
        not means.is_none(y)
    )  # Paddle's kernel reads the halves of `x` in place, and lightop's would copy them
    return op("silu", x) * y


def _softmax(x: Node, axis: Any = -1, dtype: Any = None, name: Any = None) -> Node:
    return means.softmax(x, axis, dtype=dtype)


def _attention(
    query: Node,
    key: Node,
    value: Node,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: Any = False,
    training: Any = True,
    *,
    scale: Any = None,
    enable_gqa: Any = True,
) -> Node:
    return op("attention", query, key, value, attn_mask, dropout_p, training, is_causal, scale, enable_gqa, "BSHD")


def _cross_entropy(
    input: Node,
    label: Node,
    weight: Any = None,
    ignore_index: Any = -100,
    reduction: Any = "mean",
    soft_label: Any = False,
    axis: Any = -1,
    use_softmax: Any = True,
    label_smoothing: Any = 0.0,
    name: Any = None,
) -> Node:
    means.require((means.known(soft_label), means.known(axis), means.known(use_softmax)) == (False, -1, True))
    return means.cross_entropy(input, label, weight, ignore_index, reduction, label_smoothing, is_paddles=True)


def _cross_entropy_layer(read: Callable[[str], Any], input: Node, label: Node) -> Node:
    settings = "weight", "ignore_index", "reduction", "soft_label", "axis", "use_softmax", "label_smoothing"
    return _cross_entropy(input, label, *map(read, settings))


def _plain(name: str) -> means.Meaning:
    return lambda x, name_=None: op(name, x)


_ACTIVATIONS = (nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.Silu, nn.Swish, nn.GELU, nn.CELU, nn.ELU, nn.Hardswish)


class PaddleKit(Kit):
    Layer, LAYER_NAME = nn.Layer, "paddle.nn.Layer"
    SEQUENCES, CHILDREN = (nn.Sequential, nn.LayerList), "_sub_layers"
    UNIQUE_ATTRIBUTES = ("_full_name",)
    may_pay = staticmethod(payoff.any_may_pay)
    STATELESS = (nn.CrossEntropyLoss,)
    AUTOCASTS = (paddle.amp.auto_cast,)
    KEPT_CLASSES = (nn.BatchNorm1D, nn.BatchNorm2D, nn.BatchNorm3D, nn.Linear, nn.Dropout, *_ACTIVATIONS)

    def __init__(self) -> None:
        super().__init__(paddle, _backend)
        self.expand(F.linear, _linear)
        self.define(
            {getattr(F, name): _plain(name) for name in ("relu", "relu6", "hardswish", "mish", "sigmoid", "tanh")}
        )
        self.define(
            {
                F.linear: lambda x, weight, bias=None, name=None: means.linear(x, weight, bias, True),
                _product: lambda x, weight, bias: means.product(x, weight, bias, True),
                _add_bias: lambda y, bias: op("add_bias", y, bias),
                F.silu: means.activation("silu"),
                F.swish: _plain("silu"),
                F.gelu: means.gelu,
                F.glu: means.glu,
                F.cross_entropy: _cross_entropy,
                nn.CrossEntropyLoss.forward: _cross_entropy_layer,
                paddle.take_along_axis: lambda arr, indices, axis: means.gather(arr, axis, indices),
                F.softmax: _softmax,
                F.scaled_dot_product_attention: _attention,
                paddle.matmul: lambda x, y, *flags, **named: means.matmul(x, y, *flags, **named),
                F.leaky_relu: lambda x, negative_slope=0.01, name=None: op("leaky_relu", x, negative_slope),
                F.celu: lambda x, alpha=1.0, name=None: op("celu", x, alpha),
                F.elu: lambda x, alpha=1.0, name=None: means.elu(x, alpha),
                F.softplus: means.softplus,
                F.normalize: lambda x, p=2, axis=1, epsilon=1e-12, name=None: means.normalize(x, p, axis, epsilon),
                F.swiglu: _swiglu,
                paddle.incubate.nn.functional.swiglu: _swiglu,
                paddle.in_dynamic_mode: lambda: op("is_eager"),
                F.dropout: _dropout,
                F.layer_norm: _layer_norm,
                F.group_norm: _group_norm,
                nn.BatchNorm2D.forward: _batch_norm,
            }
        )

    def as_one_operator(self, site: Callable[..., Any]) -> Any:
        """For to_static's bytecode translator, which would else cut the program at each of the step's checks."""

        def operator(*arguments: Any) -> Any:
            if paddle.in_dynamic_mode() or in_to_static_mode():
                return site(*arguments)
            # The translator is inferring shapes, in a scratch program that does not know the parts' parameters.
            with to_static_mode_guard(True):
                result = site(*arguments)
            _global_parameter_recorder.pop(paddle.static.default_main_program())
            return result

        return paddle.jit.marker.unified(operator)

    def named_layers(self, model: Any) -> Iterable[tuple[str, Any]]:
        layers: Iterable[tuple[str, Any]] = model.named_sublayers(include_self=True)
        return layers

    def dtype_and_device(self, layer: Any, model: Any) -> tuple[object, object]:
        parameter = next(iter(layer.parameters() or model.parameters()), None)
        if parameter is None:
            return paddle.get_default_dtype(), paddle.get_device()
        return parameter.dtype, parameter.place

    def find_rule(self, stock: type, layer: Any) -> Swap | None:
        return SWAPS.get(stock)

    def has_hooks(self, layer: Any) -> bool:
        return bool(layer._forward_pre_hooks or layer._forward_post_hooks)

    def is_traced(self) -> bool:
        return not paddle.in_dynamic_mode()

    def can_spare_gradients(self, layer: Any, *tensors: Any) -> bool:
        is_for_inference = not layer.training and not paddle.in_dynamic_mode()
        return is_for_inference or super().can_spare_gradients(layer, *tensors)

    def watch(self, tensor: Any, kept: Any) -> Watch:
        alias, version = tensor.detach(), tensor.inplace_version
        return Watch(lambda: alias.inplace_version != version)

    def has_saving_hooks(self) -> bool:
        return _saving_hooks.are_set

    def outside_graphs(self) -> AbstractContextManager[Any]:
        guard: AbstractContextManager[Any] = paddle.base.dygraph.guard()
        return guard

    def traceable(self, function: Callable[..., Any]) -> Any:
        """to_static converts the control flow of what a forward calls, but does not look for it in lightop's code."""
        is_converting = not paddle.in_dynamic_mode() and in_to_static_mode()
        return paddle.jit.dy2static.Call(function) if is_converting else function

    def takes(self, *tensors: Any) -> bool:
        return all([payoff.has_kernels(tensor) for tensor in tensors])

    def pays(self, fusion: str, layer: Any, x: Any) -> bool:
        return fusion != "lone_batch_norm" and payoff.pays(fusion, layer, x)

    def may_overlap(self, tensor: Any, other: Any) -> bool:
        is_eager = isinstance(tensor, paddle.Tensor) and isinstance(other, paddle.Tensor)
        return bool(tensor._is_shared_buffer_with(other)) if is_eager else tensor is other

    def have_one_shape(self, x: Any, other: Any) -> bool:
        """Either of two extents that a program does not know may turn out to be 1, and broadcast."""
        return list(x.shape) == list(other.shape) and -1 not in x.shape

    def spans(self, parameter: Any, shape: list[int]) -> bool:
        return list(parameter.shape) in (shape, [math.prod(shape)])

    def permuted(self, x: Any, order: list[int]) -> Any:
        return x.transpose(order)


KIT = PaddleKit()
