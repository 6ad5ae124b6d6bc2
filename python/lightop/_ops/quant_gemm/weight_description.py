"""What a quantised layer's `weight` is on a framework whose tensors cannot be dequantised as they are used."""

from typing import Any


class QuantizedWeightDescription:
    """Models read a weight's dtype or shape on every call. Given the codes, they would cast their inputs to int8."""

    ndim = 2

    def __init__(self, **facts: Any) -> None:
        vars(self).update(facts)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"lightop.QuantizedLinear: weight has a dtype, a shape and a device, but no values, and no {name!r}. "
            "If code reads them, give that layer to quantize's `exclude`"
        )

    def __repr__(self) -> str:
        return f"QuantizedWeightDescription(shape={list(self.shape)}, dtype={self.dtype})"
