"""What the recogniser knows of OneFlow. In nn.Graph a layer is a proxy, and its guards run on the layer behind it."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import oneflow as flow
import oneflow.nn.functional as F
from oneflow import nn
from oneflow.nn.graph import GraphModule
from oneflow.nn.graph.proxy import ProxyModule

from lightop._core.break_evens import ALWAYS, break_evens
from lightop._core.patterns import Node, op
from lightop._fuse import vocabulary as means
from lightop._fuse.kit import BREAK_EVENS, HAS_CUDA_KERNELS, Kit, Watch
from lightop._fuse.rules import Swap

from . import _backend
from ._backend.views import viewable, with_viewable_gradient
from ._rules import biased_attention

Read = Callable[[str], Any]
# Only of the fusions that do not pay everywhere, so that the others cost a layer nothing.
_SMALLEST = {name: sizes for name in BREAK_EVENS if max(map(max, sizes := break_evens(name, "oneflow"))) != ALWAYS}


def _dropout(
    x: Node, p: Any = 0.5, training: Any = True, inplace: Any = False, generator: Any = None, addend: Any = None
) -> Node:
    means.require(means.is_none(addend))
    return means.dropout(x, p, training, inplace)


def _group_norm(read: Read, x: Node) -> Node:
    return means.group_norm(x, read("num_groups"), read("weight"), read("bias"), read("eps"))


def _batch_norm(read: Read, x: Node) -> Node:
    return means.stateful(op("batch_norm_layer", x, read("self")), read("training"))


def _rms_layer_norm(x: Node, weight: Any, epsilon: Any) -> Node:
    return op("affine", op("rms_norm", x, None, epsilon), weight, None)


def _require_last_axis(x: Node, *axes: Node) -> None:
    """These operators count from the first axis, so models write `x.ndim - 1`."""
    for axis in axes:
        means.require(axis.op == "sub" and axis.args[0].op == "ndim" and axis.args[0].args[0] is x)
        means.require(means.known(axis.args[1]) == 1)


def _layer_norm(x: Node, begin_norm_axis: Node, begin_params_axis: Node, epsilon: Any) -> Node:
    return _layer_norm_affine(x, None, None, begin_norm_axis, begin_params_axis, epsilon)


def _layer_norm_affine(
    x: Node, gamma: Any, beta: Any, begin_norm_axis: Node, begin_params_axis: Node, epsilon: Any
) -> Node:
    _require_last_axis(x, begin_norm_axis, begin_params_axis)
    return means.layer_norm(x, None, gamma, beta, epsilon)


def _matmul(x: Node, other: Node, transpose_a: Any = False, transpose_b: Any = False) -> Node:
    is_weight = other.op == "constant" and len(other.value.shape) == 2
    if is_weight and not means.known(transpose_a):
        return means.linear(x, other, None, not means.known(transpose_b))
    return means.matmul(x, other, transpose_a, transpose_b)


def _cross_entropy(
    input: Node,
    target: Node,
    weight: Any = None,
    ignore_index: Any = -100,
    reduction: Any = "mean",
    label_smoothing: Any = 0.0,
) -> Node:
    return means.cross_entropy(input, target, weight, ignore_index, reduction, label_smoothing)


def _add_bias(x: Node, bias: Node, axis: Node) -> Node:
    _require_last_axis(x, axis)
    return op("add_bias", x, bias)


def _bias_dropout(a: Node, b: Node, *, p: Any = 0.5, axis: Node) -> Node:
    """It drops in evaluation too."""
    return means.dropout(_add_bias(a, b, axis), p, True)


_ACTIVATIONS = (nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.SiLU, nn.GELU, nn.CELU, nn.ELU, nn.Hardswish)


class OneFlowKit(Kit):
    Layer, LAYER_NAME = nn.Module, "oneflow.nn.Module"
    SEQUENCES, CHILDREN = (nn.Sequential, nn.ModuleList), "_modules"
    has_proxies = staticmethod(flow._oneflow_internal.lazy_mode.is_enabled)
    STATELESS = (nn.CrossEntropyLoss,)
    KEPT_CLASSES = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.Linear, nn.Dropout, *_ACTIVATIONS)

    def __init__(self) -> None:
        super().__init__(flow, _backend)
        self.define(
            {getattr(F, name): means.activation(name) for name in ("relu", "relu6", "silu", "hardswish", "mish")}
        )
        self.define(
            {
                flow._C.gelu: means.gelu,
                flow._C.gelu_with_approximate: means.gelu,
                flow._C.fast_gelu: lambda x: op("gelu_tanh", x),
                flow._C.fused_fast_gelu_mul: lambda x, multiplier: op("gelu_tanh", x) * multiplier,
                flow._C.bias_add: _add_bias,
                flow._C.fused_bias_add_gelu: lambda a, b, *, axis: op("gelu", _add_bias(a, b, axis)),
                flow._C.fused_bias_add_dropout: _bias_dropout,
                flow._C.layer_norm: _layer_norm,
                flow._C.layer_norm_affine: _layer_norm_affine,
                flow._C.hardtanh: means.hardtanh,
                flow._C.leaky_relu: lambda x, alpha=0.01, inplace=False: means.in_place(
                    op("leaky_relu", x, alpha), x, inplace
                ),
                flow._C.celu: lambda x, alpha=1.0, inplace=False: means.in_place(op("celu", x, alpha), x, inplace),
                flow._C.dropout: _dropout,
                flow._C.rms_norm: lambda x, weight, normalized_shape, eps: means.rms_norm(
                    x, normalized_shape, weight, eps
                ),
                flow._C.rms_layer_norm: _rms_layer_norm,
                flow._C.matmul: _matmul,
                flow._C.elu: means.elu,
                flow._C.softplus: means.softplus,
                F.normalize: means.normalize,
                F.glu: means.glu,
                flow._C.cross_entropy: _cross_entropy,
                flow.gather: means.gather,
                flow._C.softmax: means.softmax,
                F.layer_norm: means.layer_norm,
                nn.modules.normalization.layer_norm: means.layer_norm,
                nn.GroupNorm.forward: _group_norm,
                nn.BatchNorm2d.forward: _batch_norm,
            }
        )

    def dtype_and_device(self, layer: Any, model: Any) -> tuple[object, object]:
        parameter = next(itertools.chain(layer.parameters(), model.parameters()), flow.empty(0))
        return parameter.dtype, (parameter.placement if parameter.is_global else parameter.device).type

    def find_rule(self, stock: type, layer: Any) -> Swap | None:
        return biased_attention.rule_for(self, layer)

    def has_hooks(self, layer: Any) -> bool:
        return bool(layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks)

    def is_traced(self) -> bool:
        return False  # a graph is built by running the code

    def may_keep(self, inputs: Sequence[Any]) -> bool:
        return not self.has_proxies() and super().may_keep(inputs)

    def watch(self, tensor: Any, kept: Any) -> Watch:
        """Its tensors have no versions, so backward would silently read a later write. The copying never ends."""
        return Watch(lambda: True)

    def outside_graphs(self) -> AbstractContextManager[Any]:
        guard: AbstractContextManager[Any] = flow._oneflow_internal.lazy_mode.guard(False)
        return guard

    def origin(self, layer: Any) -> Any:
        """None if a part has graph settings of its own that only its call would apply."""
        if not isinstance(layer, ProxyModule):
            return layer
        own, *parts = (part.to(GraphModule) for part in layer.modules())
        is_apart = any(part.activation_checkpointing or part.stage_id not in (None, own.stage_id) for part in parts)
        return None if is_apart else layer.to(nn.Module)

    def still_holds(self, guard: Callable[..., bool], layer: Any, *held: Any) -> bool:
        return guard(layer.to(nn.Module) if isinstance(layer, ProxyModule) else layer, *held)

    def takes(self, *tensors: Any) -> bool:
        return all(
            _backend.is_tensor(x) and x.dtype in _backend.FLOATS and (HAS_CUDA_KERNELS or not x.is_cuda)
            for x in tensors
        )

    def pays(self, fusion: str, layer: Any, x: Any) -> bool:
        if fusion == "lone_batch_norm" or (fusion == "batch_norm" and x.is_global and x.placement.ranks.size > 1):
            return False  # the stock layer leaves the batch split, and lightop's would gather it
        return fusion not in _SMALLEST or bool(x.numel() >= _SMALLEST[fusion][layer.training][x.is_cuda])

    def apart(self, tensor: Any, callee: Any, *arguments: Any) -> Any:
        """OneFlow cannot say whether two tensors share memory, but its linear layer writes to neither."""
        return tensor if self.is_plain(self.origin(callee), nn.Linear) else super().apart(tensor, callee, *arguments)

    def permuted(self, x: Any, order: list[int]) -> Any:
        return with_viewable_gradient(viewable(x).permute(order))


KIT = OneFlowKit()
