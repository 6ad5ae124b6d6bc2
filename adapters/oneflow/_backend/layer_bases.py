"""OneFlow's side of the shared layers.

The bases keep no state beyond the stock layers', so that `optimize` can turn a stock layer into one.
"""

from collections.abc import Callable, Sequence
from typing import Any

import oneflow as flow

from lightop._core.abi import dtype_name
from lightop._ops.quant_gemm.guarded_buffers import GuardedBuffers
from lightop._ops.quant_gemm.weight_description import QuantizedWeightDescription

from .calls import Tensor
from .views import viewable, with_viewable_gradient

Layer = flow.nn.Module
Linear = flow.nn.Linear
functional = flow.nn.functional


class _Placed(flow.nn.Module):
    """Gives `device` and `dtype` to the stock layers that lack them."""

    def __init__(self, *arguments: Any, device: Any = None, dtype: Any = None, **options: Any) -> None:
        super().__init__(*arguments, **options)
        for target in (device, dtype):
            if target is not None:
                self.to(target)


class LayerNormBase(_Placed, flow.nn.LayerNorm):
    def eps_for(self, x: Tensor) -> float:
        return float(self.eps)


class RMSNormBase(flow.nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        """The stock code. A layer that `optimize` met as an RMSLayerNorm runs that one's, which takes more dtypes."""
        return (flow.nn.RMSLayerNorm if hasattr(self, "variance_epsilon") else flow.nn.RMSNorm).forward(self, x)

    def eps_for(self, x: Tensor) -> float:
        return float(self.eps)


class GroupNormBase(_Placed, flow.nn.GroupNorm):
    def norm_arguments(self) -> dict[str, Any]:
        return {"num_groups": self.num_groups, "eps": self.eps}


class _BatchNormBase(_Placed):
    def begin_step(self, x: Tensor) -> dict[str, Any]:
        """Counts the batch as the stock layer does, and returns the arguments that go with it."""
        self._check_input_dim(x)
        if self.training and self.track_running_stats and self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
        return {
            "running_mean": self.running_mean,
            "running_var": self.running_var,
            "training": self.training or (self.running_mean is None and self.running_var is None),
            "momentum": self.momentum,
            "eps": self.eps,
            "data_format": "NCHW" if self.channel_axis == 1 else "NHWC",
        }


class BatchNorm1dBase(_BatchNormBase, flow.nn.BatchNorm1d):
    pass


class BatchNorm2dBase(_BatchNormBase, flow.nn.BatchNorm2d):
    pass


class BatchNorm3dBase(_BatchNormBase, flow.nn.BatchNorm3d):
    pass


class Conv2dBase(flow.nn.Conv2d):
    def pads_with(self) -> str:
        return str(self.padding_mode)

    def conv_arguments(self) -> dict[str, Any]:
        if self.channel_pos != "channels_first":
            raise ValueError("lightop.Conv2dBiasAct: ONEFLOW_ENABLE_NHWC must be off, since it reorders the weight")
        return {"stride": self.stride, "padding": self.padding, "dilation": self.dilation, "groups": self.groups}


class QuantizedBase(GuardedBuffers, flow.nn.Module):
    pass


class QuantizedLinearBase(QuantizedBase):
    _TAKES_NESTED = False

    def _stand_for(self, dtype: Any) -> None:
        pass


class PackedLinearBase(QuantizedLinearBase):
    _CODES = "codes"
    _weight_dtype = "float32"  # by name, since OneFlow cannot pickle a dtype

    @property
    def weight(self) -> QuantizedWeightDescription:
        shape, dtype = flow.Size([self.out_features, self.in_features]), getattr(flow, self._weight_dtype)
        place = ("placement", "sbp") if self.codes.is_global else ("device",)
        facts = {name: getattr(self.codes, name) for name in ("is_global", "is_cuda", *place)}
        return QuantizedWeightDescription(shape=shape, dtype=dtype, requires_grad=False, **facts)

    def _stand_for(self, dtype: Any) -> None:
        self._weight_dtype = dtype_name(dtype)

    def _apply(self, fn: Callable[[Any], Any], *arguments: Any, **options: Any) -> Any:
        self._stand_for(fn(self.format.to(self.weight.dtype)).dtype)
        return super()._apply(fn, *arguments, **options)


def linear_weight(linear: Any) -> Tensor:
    """[out, in], and no part of any gradient."""
    return linear.weight.detach()


def merge_last_axes(tensor: Tensor, count: int) -> Tensor:
    return viewable(tensor).flatten(tensor.ndim - count)


def split_last_axis(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    return with_viewable_gradient(tensor.reshape(*tensor.shape[:-1], *shape))
