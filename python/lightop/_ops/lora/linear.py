"""A linear layer with its LoRA update. The base product is the framework's."""

from __future__ import annotations

from typing import Any

from lightop._core.arguments import type_error
from lightop._core.backend import Tensor, backend_of
from lightop._core.formula import ON_TENSOR_CORES, Arguments, Example, Extents, Formula, Maker
from lightop._core.stock import Stock
from lightop._ops.common import has_shape
from lightop._ops.dropout import mask_arguments

from .ops import has_fast_kernel, lora, lowered, update_arguments, update_formula

__all__ = ["lora_linear"]


def lora_linear(
    x: Tensor,
    weight: Tensor,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    *,
    scale: float = 1.0,
    p: float = 0.0,
    training: bool = True,
    seed: int | None = None,
) -> Tensor:
    """`x @ weight.T + bias + scale * dropout(x) @ a.T @ b.T`. See `lora`.

    On PyTorch, the products with a frozen `weight` add to the update and to its gradient where those lie.
    """
    backend = backend_of(x)
    for name, tensor in (("x", x), ("weight", weight), ("a", a), ("b", b), ("bias", x if bias is None else bias)):
        if not backend.is_tensor(tensor):
            raise type_error("lora_linear", name, "a tensor", tensor)
    wanted = [*list(b.shape)[:1], *list(a.shape)[1:]]
    for name, given, shape in (("weight", weight, wanted), ("bias", bias, wanted[:1])):
        if given is not None and len(wanted) == 2 and not has_shape(given, shape):
            raise ValueError(f"lightop.lora_linear: {name} must have shape {shape}, got {list(given.shape)}")
    narrow = backend.autocast_operand_dtype("matmul", x)
    x, weight, bias = lowered(x, narrow), lowered(weight, narrow), lowered(bias, narrow)
    stock = backend.stock
    for name, given in (("x", x), ("weight", weight), ("bias", bias)):
        if given is not None and given.dtype not in backend.FLOATS:
            raise TypeError(f"lightop.lora_linear: {name} must be float32, float16 or bfloat16, got {given.dtype}")
    is_mixed = weight.dtype != x.dtype or (bias is not None and bias.dtype != x.dtype)
    if not is_mixed and stock.can_add_products_in_place(x, weight, bias, a, b) and has_fast_kernel(x, a, b):
        mask = mask_arguments("lora_linear", x, p, training, seed)
        y: Tensor = stock.lora_linear(x, weight, bias, a, b, *mask, scale, narrow is not None)
        return y
    if is_mixed or not stock.computes_in(x):
        wide_bias = None if bias is None else stock.widened(bias)
        base = stock.cast(stock.linear(stock.widened(x), stock.widened(weight), wide_bias), x.dtype)
    else:
        base = stock.linear(x, weight, bias)
    return lora(x, a, b, base, scale=scale, p=p, training=training, seed=seed)


def _formula(stock: Stock, x: Any, weight: Any, a: Any, b: Any, bias: Any, **options: Any) -> Any:
    return update_formula(stock, x, a, b, stock.linear(x, weight, bias), **options)


def _arguments(make: Maker, shape: Extents) -> Arguments:
    """With a frozen, square weight."""
    arguments = {name: value for name, value in update_arguments(make, shape).items() if name != "residual"}
    return arguments | {"weight": make.constant((shape[-1], shape[-1])) * shape[-1] ** -0.5}


_EXAMPLE = Example(
    _arguments, (3, 24, 272), (4, 2048, 2048), ranks=(2, 8), dtypes=ON_TENSOR_CORES, needs_stock_arithmetic=True
)
FORMULAS = (Formula(lora_linear, _formula, _EXAMPLE),)
