"""Finds the copies in a PyTorch profile that do nothing but rearrange a tensor."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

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
    # In PyTorch 2.11, only this tree has the strides.
    roots = profile.profiler.kineto_results.experimental_event_tree()  # type: ignore[union-attr]
    return [LayoutCopy(shape, root.name) for root in roots for shape in _rearranged_shapes(root)]


def _rearranged_shapes(event: Any) -> Iterator[tuple[int, ...]]:
    if event.name != "aten::copy_":
        for child in event.children:
            yield from _rearranged_shapes(child)
        return
    target, source = event.extra_fields.inputs[:2]
    if target.sizes == source.sizes and _rearranges(target.sizes, target.strides, source.strides):
        yield tuple(target.sizes)


def _rearranges(shape: Sequence[int], strides: Sequence[int], source_strides: Sequence[int]) -> bool:
    # Single and broadcast axes have no place in the order.
    axes = [axis for axis, extent in enumerate(shape) if extent > 1 and source_strides[axis]]
    return sorted(axes, key=strides.__getitem__) != sorted(axes, key=source_strides.__getitem__)
