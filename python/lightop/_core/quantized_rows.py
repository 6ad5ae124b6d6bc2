"""What fused code hands to quantised linear layers in place of a float tensor, if nothing else reads that."""

from typing import Any, TypeVar

Function = TypeVar("Function")
_MARK = "_lightop_takes_quantized_rows"


class QuantizedRows:
    """Stands for a tensor of `dtype`, and answers what `_fuse/readers.py` lets code ask of it. Nothing writes to it."""

    def __init__(self, codes: Any, scale: Any, dtype: Any) -> None:
        self.codes, self.scale, self.dtype = codes, scale, dtype

    @property
    def shape(self) -> Any:
        return self.codes.shape

    @property
    def ndim(self) -> Any:
        return self.codes.ndim

    @property
    def device(self) -> Any:
        return self.codes.device

    def size(self, *axis: Any, **named_axis: Any) -> Any:
        return self.codes.size(*axis, **named_axis)

    def dim(self) -> Any:
        return self.codes.dim()

    def numel(self) -> Any:
        return self.codes.numel()


def takes_quantized_rows(forward: Function) -> Function:
    """For the forward of a layer whose `_row_dtype` names the codes that it takes, or is None if it wants floats."""
    setattr(forward, _MARK, True)
    return forward


def row_dtype_of(layer: Any) -> str | None:
    forward = getattr(type(layer), "forward", None)  # which a scripted layer's class refuses
    return layer._row_dtype if hasattr(forward, _MARK) else None
