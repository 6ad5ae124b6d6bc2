"""Finds the copies in a PyTorch profile that do nothing but rearrange a tensor."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch


class LayoutCopy(NamedTuple):
    shape: tuple[int, ...]
    # The outermost operator that made it, such as "aten::contiguous" or "aten::conv2d".
    operator: str


def layout_copies(step: Callable[[], object]) -> list[LayoutCopy]:
    """Runs `step`, and lists its copies between tensors of one shape whose axes lie in different orders in memory.

    Those inside PyTorch's operators count. Those that cuDNN, oneDNN or lightop make in a workspace do not show.
    """
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        step()
    copies = []
    for event in profile.events():
        if event.name != "aten::copy_" or (event.cpu_parent and event.cpu_parent.name == "aten::copy_"):
            continue
        (shape, source_shape), (strides, source_strides) = event.input_shapes[:2], event.structured_input_strides[:2]
        if shape == source_shape and _rearranges(shape, strides, source_strides):
            outermost = event
            while outermost.cpu_parent is not None:
                outermost = outermost.cpu_parent
            copies.append(LayoutCopy(tuple(shape), outermost.name))
    return copies


def _rearranges(shape: Sequence[int], strides: Sequence[int], source_strides: Sequence[int]) -> bool:
    # Single and broadcast axes have no place in the order.
    axes = [axis for axis, extent in enumerate(shape) if extent > 1 and source_strides[axis]]
    return sorted(axes, key=strides.__getitem__) != sorted(axes, key=source_strides.__getitem__)
