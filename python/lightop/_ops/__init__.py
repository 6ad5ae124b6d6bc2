"""Every operator's declaration. This package needs only the standard library: the build runs it."""

from . import row_norm
from .declaration import Op

FORWARD_OPS: tuple[Op, ...] = (*row_norm.OPS,)
OPS: dict[str, Op] = {op.name: op for forward in FORWARD_OPS for op in (forward, forward.gradient) if op}
