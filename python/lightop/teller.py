"""Can a kernel of this build run a problem, and is it worth it? The rules live in the core."""

from collections.abc import Sequence
from typing import NamedTuple

from . import _core
from ._ops import OPS

__all__ = ["Verdict", "layernorm", "rmsnorm"]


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


def _row_norm(op: str, x_shape: Sequence[int | None], dtype: object, device: object, eps: float) -> Verdict:
    x = _core.TensorType(tuple(x_shape), _core.dtype_name(dtype))
    verdict = _core.tell(OPS[op], [x], {"eps": eps}, _device_kind(device))
    return Verdict(bool(verdict.supported), bool(verdict.profitable), verdict.reason.decode())


def _device_kind(device: object) -> str:
    kind = str(device).removeprefix("Place(").rstrip(")").partition(":")[0]
    return "cuda" if kind == "gpu" else kind
