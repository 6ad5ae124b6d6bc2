"""LoRA's update, added to a base layer's result. common_kernels/lora/problem.h has the formulas."""

from __future__ import annotations

import functools
import math
from numbers import Real
from typing import Any

from lightop._core import abi
from lightop._core.backend import Dtype, Tensor, backend_of, constant_in_graphs
from lightop._core.declaration import FOR_BACKWARD, Attr, Axes, Backward, Check, Input, Op, Output
from lightop._core.formula import ON_TENSOR_CORES, Arguments, Example, Extents, Formula, Maker
from lightop._core.stock import Stock
from lightop._ops.common import ROWS
from lightop._ops.dropout import FIXED_SEED, P_IS_A_PROBABILITY, SEED, P, dropped, mask_arguments

__all__ = ["lora"]

INS, OUTS, RANK = map(Axes, ("ins", "outs", "rank"))
X = Input("x", (ROWS, INS), differentiable=True)
A = Input("a", (RANK, INS), differentiable=True)
B = Input("b", (OUTS, RANK), differentiable=True)
RESIDUAL = Input("residual", (ROWS, OUTS), optional=True, differentiable=True)
HIDDEN = Output("hidden", (ROWS, RANK), ("float32",), produced_if=FOR_BACKWARD)
SCALE = Attr("scale", "float", 1.0)
# Lets a GPU round the factors and the narrow products to x's dtype, as autocast would.
ROUNDS_FACTORS = Attr("rounds_factors", "bool", False)

LORA = Op(
    name="lora",
    kernel="lora",
    inputs=(X, A, B, RESIDUAL, SEED),
    outputs=(Output("y", (ROWS, OUTS), (RESIDUAL, X), differentiable=True), HIDDEN),
    attrs=(P, FIXED_SEED, SCALE, ROUNDS_FACTORS, FOR_BACKWARD),
    checks=(Check(SCALE.is_finite(), "scale", "be finite", SCALE), P_IS_A_PROBABILITY),
    shardable=(ROWS,),
    backward=Backward(saves=(X, A, B, HIDDEN, SEED), attrs=(P, FIXED_SEED, SCALE, ROUNDS_FACTORS), addend=RESIDUAL),
)
OPS = (LORA,)
_NO_DROPOUT = {"p": 0.0}


def lora(
    x: Tensor,
    a: Tensor,
    b: Tensor,
    residual: Tensor | None = None,
    *,
    scale: float = 1.0,
    p: float = 0.0,
    training: bool = True,
    seed: int | None = None,
) -> Tensor:
    """`residual + scale * dropout(x) @ a.T @ b.T`, in the residual's dtype, else x's.

    `residual` is the base layer's result, `a` is [rank, in] and `b` is [out, rank]. Those two may be float32 beside a
    16-bit `x`. Autocast lowers only `x`.
    """
    backend = backend_of(x)
    seed_tensor, p, fixed_seed = mask_arguments("lora", x, p, training, seed)
    narrow = None
    if backend.is_tensor(x) and backend.is_tensor(a) and backend.is_tensor(b):
        narrow = backend.autocast_operand_dtype("matmul", x)
        x = lowered(x, narrow)
        tensors = x, a, b, residual
        if not has_fast_kernel(*tensors) and _is_composable(tensors, scale, p):
            y: Tensor = _composed(backend.stock, *tensors, float(scale), float(p), seed)
            return y
    return backend.call("lora", x, a, b, residual, seed_tensor, p, fixed_seed, scale, narrow is not None)[0]


def lowered(x: Any, narrow: Dtype | None) -> Any:
    """As autocast would cast it, if that is on and gives this dtype."""
    is_cast = narrow is not None and x is not None and x.dtype != narrow and x.dtype in backend_of(x).FLOATS
    return backend_of(x).cast(x, narrow) if is_cast else x


def has_fast_kernel(x: Any, a: Any, b: Any, residual: Any = None) -> bool:
    """True too for a call that only the op can refuse."""
    backend = backend_of(x)
    if len(a.shape) != 2 or len(b.shape) != 2 or not (residual is None or backend.is_tensor(residual)):
        return True
    constant = backend.tracing.constant
    extents = constant(a.shape[0]), constant(a.shape[1]), constant(b.shape[0])
    return _pays(*extents, x.dtype, (x if residual is None else residual).dtype, backend.tracing.device(x))


@constant_in_graphs
def _pays(rank: int, ins: int, outs: int, dtype: Any, result_dtype: Any, device: Any) -> bool:
    return _ask_teller(rank, ins, outs, dtype, result_dtype, device)


@functools.lru_cache(maxsize=256)
def _ask_teller(rank: int, ins: int, outs: int, dtype: Any, result_dtype: Any, device: Any) -> bool:
    types = [abi.TensorType(shape, abi.dtype_name(dtype)) for shape in ((None, ins), (rank, ins), (outs, rank))]
    types.append(abi.TensorType((None, outs), abi.dtype_name(result_dtype)))
    verdict = abi.tell(LORA, types, _NO_DROPOUT, abi.device_kind(device))
    return bool(verdict.profitable or not verdict.supported)


def _is_composable(tensors: tuple[Any, ...], scale: Any, p: float) -> bool:
    is_number = isinstance(scale, (float, int, Real)) and -math.inf < float(scale) < math.inf
    return is_number and 0 <= p <= 1 and _are_composable(backend_of(tensors[0]).tracing.describe(tensors))


@constant_in_graphs
def _are_composable(tensors: tuple[Any, ...]) -> bool:
    """Checks them, given each one's (shape, dtype, device). Frameworks refuse most empty operands."""
    abi.infer(
        LORA, [tensor and abi.TensorType(tensor[0], abi.dtype_name(tensor[1])) for tensor in tensors], _NO_DROPOUT
    )
    return all(0 not in tensor[0] and tensor[2] == tensors[0][2] for tensor in tensors if tensor)


def _composed(stock: Stock, x: Any, a: Any, b: Any, residual: Any, scale: float, p: float, seed: int | None) -> Any:
    """The scale goes on the narrow matrix, where it costs next to nothing."""
    dtype = (x if residual is None else residual).dtype
    if backend_of(x).autocast_operand_dtype("matmul", x) is None and not x.dtype == a.dtype == b.dtype:
        x, a, b = stock.widened(x), stock.widened(a), stock.widened(b)
    hidden = stock.matmul(dropped(stock, x, p, True, seed), a, transpose_b=True) * scale
    update = stock.cast(stock.matmul(hidden, b, transpose_b=True), dtype)
    return update if residual is None else residual + update


def update_formula(stock: Stock, x: Any, a: Any, b: Any, residual: Any, scale: float, **mask: Any) -> Any:
    hidden = stock.matmul(dropped(stock, x, **mask), a, transpose_b=True)
    update = stock.matmul(hidden, b, transpose_b=True) * scale
    return update if residual is None else residual + update


def update_arguments(make: Maker, shape: Extents) -> Arguments:
    """At the shape of x and of the result, with rank 16."""
    factors = {"a": make.normal((16, shape[-1])), "b": make.normal((shape[-1], 16))}
    return {"x": make.normal(shape), **factors, "residual": make.normal(shape), "scale": shape[-1] ** -0.5 / 4}


def _floor(shape: Extents, float_bytes: int) -> float:
    """The residual's gradient is the incoming one."""
    return 6 * math.prod(shape) * float_bytes


_EXAMPLE = Example(update_arguments, (3, 24, 272), (4, 2048, 2048), ranks=(2, 8), floor=_floor, dtypes=ON_TENSOR_CORES)
FORMULAS = (Formula(lora, update_formula, _EXAMPLE, results=("residual x",)),)
