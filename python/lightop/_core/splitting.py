"""What a function may ask about tensors that are split across devices, where an op's own sharding is not enough."""

import math
from typing import Any

# In place of a tensor's axis, where a dimension of the mesh splits none.
UNSPLIT, SUMMED = -1, -2
Layout = tuple[int, ...]  # for each dimension of the mesh


class Splitting:
    """For a framework that has no such tensors. The others have a subclass in their `_backend/splitting.py`."""

    def layout(self, tensor: Any) -> Layout:
        """Empty for a plain tensor."""
        return ()

    def mesh_shape(self, tensor: Any) -> tuple[int, ...]:
        return ()

    def parts(self, tensor: Any, axis: int) -> int:
        """The fewest positions that an axis needs, to be split along with that one."""
        layout = self.layout(tensor)
        if axis < 0 or axis not in layout:
            return 1
        return math.prod([ranks for ranks, own in zip(self.mesh_shape(tensor), layout, strict=True) if own == axis])

    def placed(self, tensor: Any, layout: Layout) -> Any:
        """For a framework that must be told where an op's input is best, and its gradient."""
        return tensor

    def part(self, tensor: Any, layout: Layout, gradient: Layout, beside: Any) -> Any:
        """This rank's part in that layout, on the mesh of `beside`. The parts' gradients have the other layout."""
        raise NotImplementedError

    def whole(self, part: Any, shape: tuple[int, ...], layout: Layout, beside: Any) -> Any:
        raise NotImplementedError
