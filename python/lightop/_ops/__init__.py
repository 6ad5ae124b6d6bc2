"""Every operator's declaration. This package needs only the standard library: the build runs it."""

from . import attention, channel_norm, conv, elementwise, losses, permute, quant_gemm, row_norm, softmax
from .declaration import Op

_FAMILIES = (row_norm, elementwise, softmax, channel_norm, conv, quant_gemm, losses, permute, attention)
FORWARD_OPS: tuple[Op, ...] = tuple(op for family in _FAMILIES for op in family.OPS)
OPS: dict[str, Op] = {op.name: op for forward in FORWARD_OPS for op in (forward, forward.gradient) if op}
MUTABLE_INPUTS = {name: tuple(i for i, tensor in enumerate(op.inputs) if tensor.mutable) for name, op in OPS.items()}
