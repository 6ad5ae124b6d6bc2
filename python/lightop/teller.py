"""Can a kernel of this build run a problem, and is it worth it? The rules live in the core."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ._core import abi
from ._ops import OPS
from ._ops.conv.options import conv_attributes

__all__ = ["Verdict", "conv2d", "layernorm", "rmsnorm"]


class Verdict(NamedTuple):
    supported: bool
    profitable: bool
    reason: str


def layernorm(x_shape: Sequence[int | None], *, dtype: object, device: object, eps: float = 1e-5) -> Verdict:
    """The verdict on `layernorm` and its fused forms.

    An unknown extent is None or -1. `dtype` and `device` are a framework's objects, or names such as
    "float16" and "cuda".
    """
    return _row_norm("layernorm", x_shape, dtype, device, eps)


def rmsnorm(x_shape: Sequence[int | None], *, dtype: object, device: object, eps: float = 1e-5) -> Verdict:
    """The verdict on `rmsnorm` and its fused forms. The arguments are those of `layernorm`."""
    return _row_norm("rmsnorm", x_shape, dtype, device, eps)


def conv2d(
    x_shape: Sequence[int | None],
    weight_shape: Sequence[int | None],
    *,
    dtype: object,
    device: object,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    act: str = "identity",
    act_param: float | None = None,
    residual: bool = False,
    data_format: str = "NCHW",
    channels_last: bool = False,
) -> Verdict:
    """The verdict on `conv2d_bias_act` with every tensor of `dtype`.

    `residual` says whether there is one, and `channels_last` whether an "NCHW" x is stored so, as PyTorch's can be.
    """
    try:
        attrs = conv_attributes(stride, padding, dilation, groups, act, act_param, data_format, channels_last)
    except (TypeError, ValueError) as error:
        return Verdict(False, False, str(error))
    x, weight, addend = (
        abi.TensorType(tuple(shape), abi.dtype_name(dtype)) for shape in (x_shape, weight_shape, [None] * 4)
    )
    return _ask("conv2d_bias_act", [x, weight, None, addend if residual else None], attrs._asdict(), device)


def _row_norm(op: str, x_shape: Sequence[int | None], dtype: object, device: object, eps: float) -> Verdict:
    return _ask(op, [abi.TensorType(tuple(x_shape), abi.dtype_name(dtype))], {"eps": eps}, device)


def _ask(op: str, inputs: Sequence[abi.TensorType | None], attrs: Mapping[str, object], device: object) -> Verdict:
    verdict = abi.tell(OPS[op], inputs, attrs, abi.device_kind(device))
    return Verdict(bool(verdict.supported), bool(verdict.profitable), verdict.reason.decode())
