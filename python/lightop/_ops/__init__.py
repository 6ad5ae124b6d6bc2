"""Every operator's declaration. This package needs only the standard library: the build runs it."""

from . import channel_norm, conv, elementwise, row_norm, softmax
from .declaration import Op

FORWARD_OPS: tuple[Op, ...] = (*row_norm.OPS, *elementwise.OPS, *softmax.OPS, *channel_norm.OPS, *conv.OPS)
OPS: dict[str, Op] = {op.name: op for forward in FORWARD_OPS for op in (forward, forward.gradient) if op}
MUTABLE_INPUTS = {name: tuple(i for i, tensor in enumerate(op.inputs) if tensor.mutable) for name, op in OPS.items()}
