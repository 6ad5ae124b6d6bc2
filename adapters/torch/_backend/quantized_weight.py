"""A quantised linear layer's `weight`, for stock code that reads it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map


class QuantizedWeight:
    """Acts as the float matrix that the codes stand for, and computes it only when its values are used.

    Most models read just its dtype. PyTorch's fused transformer layers see `__torch_function__`, and call the linear
    layer instead of taking its weight.
    """

    requires_grad, ndim = False, 2

    def __init__(self, layer: Any, is_transposed: bool = False) -> None:
        self.codes: Tensor = layer.codes
        self.dtype: torch.dtype = layer._weight_dtype
        self.is_transposed, self._layer, self._bias = is_transposed, layer, layer.bias

    @property
    def shape(self) -> torch.Size:
        outs, ins = self._layer.out_features, self._layer.in_features
        return torch.Size((ins, outs) if self.is_transposed else (outs, ins))

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def T(self) -> "QuantizedWeight":
        return QuantizedWeight(self._layer, not self.is_transposed)

    @property
    def data(self) -> "QuantizedWeight":
        return self  # so that a write through it is refused too

    @data.setter
    def data(self, value: object) -> None:
        _refuse_write("copy_")

    def detach(self) -> "QuantizedWeight":
        return self

    def dequantize(self) -> Tensor:
        matrix: Tensor = self._layer._float_weight().to(self.dtype)
        return matrix.T if self.is_transposed else matrix

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        if isinstance(arguments[0] if arguments else options.get("tensor"), cls):
            _refuse_write(function.__name__)
        weights = [each for each in (*arguments, *options.values()) if isinstance(each, cls)]

        def plain(value: Any) -> Any:
            for weight in weights:
                if weight._bias is not None and value is weight._bias:  # which is float32 in a model of any dtype
                    return weight._bias.to(weight.dtype)
            return value.dequantize() if isinstance(value, cls) else value

        return function(*tree_map(plain, arguments), **tree_map(plain, options))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"a quantised weight has no attribute {name!r}")
        _refuse_write(name)
        return getattr(self.dequantize(), name)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"QuantizedWeight({self.dequantize()})"


def _refuse_write(name: str) -> None:
    """It would change a temporary matrix, and be lost."""
    if name.endswith("_") and not name.endswith("__"):
        raise RuntimeError(
            f"lightop: a quantised layer's weight is read-only, so {name} cannot change it. Change the float layer, "
            "or merge an adapter into that, and quantise it again"
        )


def _on_values(name: str) -> Callable[..., Any]:
    return lambda weight, *others: getattr(weight.dequantize(), name)(*others)


# Python looks for operators on the class alone.
for _name in ("add", "sub", "mul", "truediv", "matmul", "pow"):
    for _method in (f"__{_name}__", f"__r{_name}__"):
        setattr(QuantizedWeight, _method, _on_values(_method))
for _name in ("getitem", "neg", "abs", "eq", "ne", "lt", "le", "gt", "ge"):
    setattr(QuantizedWeight, f"__{_name}__", _on_values(f"__{_name}__"))
