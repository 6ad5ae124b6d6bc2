"""Paddle's own operators, for formulas and for the calls that no kernel takes."""

from collections.abc import Sequence

import paddle
import paddle.nn.functional as F

from lightop._core.stock import Stock, activations_of
from lightop._ops.conv.options import ConvAttributes

from . import tracing
from .calls import Dtype, Tensor

_EVERYWHERE = ("layer_norm", "group_norm", "batch_norm", "logcumsumexp", "rnnt_loss")
_NARROW = (paddle.float16, paddle.bfloat16)


def _is_on_cpu(x: Tensor) -> bool:
    return "cpu" in tracing.device(x)


class PaddleStock(Stock):
    library, functional = paddle, F
    activations = activations_of(paddle) | {
        "gelu_tanh": lambda x, _: F.gelu(x, approximate=True),
        "hardsigmoid": lambda x, slope: F.hardsigmoid(x, slope, 0.5),
    }
    largest_layer_norm_eps = 1e-3
    has_unbiased_running_var = False

    def has(self, operator: str, x: Tensor) -> bool:
        return operator in _EVERYWHERE

    def computes_in(self, x: Tensor) -> bool:
        return x.dtype not in _NARROW or not _is_on_cpu(x)

    def weighs_infinite_rows(self, x: Tensor) -> bool:
        return x.dtype == paddle.float32 and _is_on_cpu(x)

    def cast(self, x: Tensor, dtype: Dtype) -> Tensor:
        return x if x.dtype == dtype else x.astype(dtype)

    def zeros(self, shape: Sequence[int], beside: Tensor) -> Tensor:
        return paddle.zeros(shape, "float32", device=beside.place if paddle.in_dynamic_mode() else None)

    def arange(self, count: int, beside: Tensor) -> Tensor:
        return paddle.arange(count, dtype="int64", device=beside.place if paddle.in_dynamic_mode() else None)

    def permuted(self, x: Tensor, order: Sequence[int]) -> Tensor:
        return x.transpose(list(order))

    def contiguous(self, x: Tensor) -> Tensor:
        return x.contiguous() if paddle.in_dynamic_mode() else x

    def gather(self, x: Tensor, axis: int, index: Tensor) -> Tensor:
        return paddle.take_along_axis(x, index, axis, broadcast=False)

    def assign(self, target: Tensor, value: Tensor) -> None:
        paddle.assign(self.cast(value.detach(), target.dtype), target)

    def shaped_like(self, residual: Tensor, y: Tensor) -> Tensor:
        """The reshape fails at run time, where the sum would broadcast."""
        return residual.reshape(paddle.shape(y)) if -1 in (*residual.shape, *y.shape) else residual

    def matmul(self, a: Tensor, b: Tensor, transpose_b: bool = False) -> Tensor:
        return paddle.matmul(a, b, transpose_y=transpose_b)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, is_in_out: bool = False) -> Tensor:
        return F.linear(x, weight, bias) if is_in_out else super().linear(x, weight, bias)

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, attrs: ConvAttributes) -> Tensor:
        """Paddle's own "SAME" would ignore the dilation."""
        data_format, row_axis = ("NCHW", 2) if attrs.channel_axis == 1 else ("NHWC", 1)
        sizes = [x.shape[axis] if x.shape[axis] >= 0 else paddle.shape(x)[axis] for axis in (row_axis, row_axis + 1)]
        pads = [pad for axis in (0, 1) for pad in attrs.pads(axis, sizes[axis], weight.shape[2 + axis])]
        if not all(isinstance(pad, int) for pad in pads):
            pads = [paddle.full([], pad, "int64") if isinstance(pad, int) else pad for pad in (*pads[2:], *pads[:2])]
            x, pads = F.pad(x, paddle.stack(pads).astype("int32"), data_format=data_format), [0] * 4
        return F.conv2d(x, weight, bias, attrs.strides, pads, attrs.dilations, attrs.groups, data_format)

    def may_need_gradient(self, tensors: Sequence[Tensor | None]) -> bool:
        # A program that is built under no_grad may still be saved, and trained later.
        recording = paddle.is_grad_enabled() or not paddle.in_dynamic_mode()
        return recording and any(t is not None and not t.stop_gradient for t in tensors)

    def gradients(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], incoming: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        return list(paddle.grad(outputs, inputs, incoming))

    def ctc_loss(
        self, logits: Tensor, targets: Tensor, lengths: tuple[Tensor, Tensor], blank: int, zero_infinity: bool
    ) -> Tensor:
        integers = self.cast(targets, paddle.int32), *(self.cast(each, paddle.int64) for each in lengths)
        return F.ctc_loss(logits, *integers, blank, reduction="none", zero_infinity=zero_infinity)

    def group_norm(self, x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return F.group_norm(x, groups, eps, weight, bias)

    def batch_norm(self, x: Tensor, vectors: Sequence[Tensor], training: bool, momentum: float, eps: float) -> Tensor:
        return F.batch_norm(x, *vectors, training, 1 - momentum, eps)

    def rnnt_loss(self, logits: Tensor, targets: Tensor, lengths: tuple[Tensor, Tensor], blank: int) -> Tensor:
        # Only its GPU kernel applies the log-softmax itself, and `log_softmax` has a very slow gradient on wide rows.
        x = F.softmax(logits).log() if _is_on_cpu(logits) else logits
        return F.rnnt_loss(x, targets, *lengths, blank, fastemit_lambda=0.0, reduction="none")


stock = PaddleStock()
