"""Refuses, before it runs, each operator that a CUDA graph could not capture, or would not repeat rightly."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .cache import Uncovered

aten = torch.ops.aten
_LIBRARIES = ("aten", "prim", "lightop")
_WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# These wait for the device only to count the elements of a mask.
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# These take a number on the host as their kernel's argument, and copy nothing.
_TAKE_HOST_NUMBERS = {getattr(aten, name + end) for name in ("add", "sub", "mul", "div") for end in ("", "_")}


class DryStep(TorchDispatchMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device = device

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if objection := self._objection(func, args, kwargs or {}):
            raise Uncovered(f"a step calls {func}, which {objection}")
        return func(*args, **kwargs or {})

    def _objection(self, op: Any, arguments: Any, options: dict[str, Any]) -> str | None:
        family = op.overloadpacket
        if op.namespace not in _LIBRARIES or family is aten._grouped_mm:
            return "may wait for the device"
        if torch.Tag.nondeterministic_seeded in op.tags and "scaled_dot_product" not in op.__name__:
            return "draws random numbers"
        tensors = [each for each in tree_leaves((arguments, options)) if isinstance(each, Tensor)]
        places = self._places(tensors, options)
        if places == {False}:  # constants, unless something writes to them
            return "changes a tensor on the host" if op._schema.is_mutable else None
        if family in _INDEXING:
            if any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in arguments[1]):
                return "waits for the device"
        elif not _WAITING.isdisjoint(op.tags):
            return "waits for the device"
        if family is aten.lift_fresh:  # it ends torch.tensor, whose copy to the device no mode sees
            return None if arguments[0].is_cpu and arguments[0].ndim == 0 else "copies from the host"
        if family in _TAKE_HOST_NUMBERS:
            places = self._places([each for each in tensors if each.ndim], options)
        return "copies to or from the host" if False in places else None

    def _places(self, tensors: list[Tensor], options: dict[str, Any]) -> set[bool]:
        """Whether each operand, and any result whose place is named, is on the device."""
        devices = [*(each.device for each in tensors), options.get("device")]
        return {each.type == self._device.type for each in devices if each is not None}
