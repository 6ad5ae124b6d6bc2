"""PyTorch's side of the shared layers.

The bases keep no state beyond the stock layers', so that `optimize` can turn a stock layer into one.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightop._ops.quant_gemm.guarded_buffers import GuardedBuffers

from .quantized_weight import QuantizedWeight

Layer = torch.nn.Module
Linear = torch.nn.Linear
functional = torch.nn.functional


class LayerNormBase(torch.nn.LayerNorm):
    def eps_for(self, x: Tensor) -> float:
        return self.eps


class RMSNormBase(torch.nn.RMSNorm):
    def __init__(self, normalized_shape: Any, eps: float | None = 1e-5, *args: Any, **options: Any) -> None:
        super().__init__(normalized_shape, eps, *args, **options)

    def eps_for(self, x: Tensor) -> float:
        # PyTorch reads None as the epsilon of the type that it computes in.
        return torch.finfo(torch.float32).eps if self.eps is None else self.eps


class GroupNormBase(torch.nn.GroupNorm):
    def norm_arguments(self) -> dict[str, Any]:
        return {"num_groups": self.num_groups, "eps": self.eps}


class _BatchNormBase(torch.nn.modules.batchnorm._BatchNorm):
    def begin_step(self, x: Tensor) -> dict[str, Any]:
        """Counts the batch as the stock layer does, and returns the arguments that go with it."""
        self._check_input_dim(x)
        momentum = self.momentum or 0.0
        if self.training and self.track_running_stats and self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
            momentum = 1 / float(self.num_batches_tracked) if self.momentum is None else momentum
        uses_running = self.track_running_stats or not self.training
        return {
            "running_mean": self.running_mean if uses_running else None,
            "running_var": self.running_var if uses_running else None,
            "training": self.training or (self.running_mean is None and self.running_var is None),
            "momentum": momentum,
            "eps": self.eps,
        }


class BatchNorm1dBase(_BatchNormBase, torch.nn.BatchNorm1d):
    pass


class BatchNorm2dBase(_BatchNormBase, torch.nn.BatchNorm2d):
    pass


class BatchNorm3dBase(_BatchNormBase, torch.nn.BatchNorm3d):
    pass


class Conv2dBase(torch.nn.Conv2d):
    def pads_with(self) -> str:
        return str(self.padding_mode)

    def conv_arguments(self) -> dict[str, Any]:
        return {"stride": self.stride, "padding": self.padding, "dilation": self.dilation, "groups": self.groups}


class QuantizedBase(GuardedBuffers, torch.nn.Module):
    pass


class QuantizedLinearBase(QuantizedBase, torch.nn.Linear):
    """Stock code reads a linear layer's `weight`, so here that is the float matrix, and the buffer is `codes`.

    It is a Linear because tools such as PEFT put their adapters on nothing else.
    """

    _CODES = "codes"
    _TAKES_NESTED = True
    codes: Tensor
    _is_hf_initialized = True  # or transformers would try to draw new weights for it

    def __init__(self) -> None:
        torch.nn.Module.__init__(self)
        self._weight_dtype = torch.get_default_dtype()

    @property
    def weight(self) -> QuantizedWeight:  # type: ignore[override]
        return QuantizedWeight(self)

    def _stand_for(self, dtype: torch.dtype) -> None:
        self._weight_dtype = dtype

    def _on_each_part(self, x: Tensor) -> Tensor:
        """nn.TransformerEncoder nests a padded batch if its first layer is a float one."""
        return torch.nested.as_nested_tensor([self.forward(part) for part in x.unbind()], layout=x.layout)

    def _apply(self, fn: Callable[[Any], Any], *arguments: Any, **options: Any) -> Any:
        self._weight_dtype = fn(self.codes.new_empty(0, dtype=self._weight_dtype)).dtype
        return super()._apply(fn, *arguments, **options)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """0.1.0 called the buffer `weight`, and kept no dtype."""
        buffers = {self._CODES if name == "weight" else name: each for name, each in state["_buffers"].items()}
        super().__setstate__({"_weight_dtype": torch.float32, **state, "_buffers": buffers})


PackedLinearBase = QuantizedLinearBase


def linear_weight(linear: Linear) -> Tensor:
    """[out, in], and no part of any gradient."""
    return linear.weight.detach()


def merge_last_axes(tensor: Tensor, count: int) -> Tensor:
    return tensor.flatten(-count)


def split_last_axis(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    return tensor.unflatten(-1, shape)
