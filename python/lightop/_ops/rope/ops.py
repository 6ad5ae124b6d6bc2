"""The rotary embedding of q and k, alone or after each head's RMS norm. There is an op for each layout."""

from __future__ import annotations

import functools
import math
from typing import Any

from lightop._core import abi
from lightop._core.arguments import choose
from lightop._core.backend import Dtype, Tensor, backend_of, constant_in_graphs
from lightop._core.declaration import Attr, Axes, Backward, Check, Input, Op, Output, Shape
from lightop._core.formula import Arguments, Example, Extents, Formula, Maker
from lightop._core.stock import Stock
from lightop._ops.common import EPS, EPS_IS_USABLE, OUT_DTYPE
from lightop._ops.row_norm.rms_norm import rms_norm_formula

__all__ = ["rmsnorm_rope", "rope"]

LAYOUTS = ("BSHD", "SBHD", "BHSD")

BATCH, POSITIONS, HEADS, DEPTH, ROTARY = map(Axes, ("batch", "positions", "heads", "depth", "rotary"))
K_HEADS = Axes("k_heads", groups=HEADS)
COS, SIN = (
    Input(name, (Axes(f"{name}_rows", variadic=True), ROTARY), broadcasts_to=(BATCH, POSITIONS, ROTARY))
    for name in ("cos", "sin")
)
Q_WEIGHT, K_WEIGHT = (Input(f"{name}_weight", (DEPTH,), optional=True, differentiable=True) for name in "qk")
INTERLEAVED = Attr("interleaved", "bool", False)
WEIGHT_OFFSET = Attr("weight_offset", "float", 0.0)
NORM_ATTRS = EPS, WEIGHT_OFFSET
NORM_CHECKS = EPS_IS_USABLE, Check(WEIGHT_OFFSET.is_finite(), "weight_offset", "be finite", WEIGHT_OFFSET)

TABLES_FIT = (
    Check((ROTARY.extent % 2).equals(0), "the last axis of cos and sin", "have an even extent", ROTARY.extent),
    Check(ROTARY.extent <= DEPTH.extent, "cos and sin", ("be no wider than a head, ", DEPTH.extent), ROTARY.extent),
)


def _shape(layout: str, heads: Axes) -> Shape:
    return tuple({"B": BATCH, "S": POSITIONS, "H": heads, "D": DEPTH}[letter] for letter in layout)


def _declared(layout: str, *, normalises: bool) -> Op:
    q = Input("q", _shape(layout, HEADS), differentiable=True)
    k = Input("k", _shape(layout, K_HEADS), optional=True, differentiable=True)
    weights = (Q_WEIGHT, K_WEIGHT) if normalises else ()
    attrs = (INTERLEAVED, *NORM_ATTRS) if normalises else (INTERLEAVED,)
    norm_checks = (
        *NORM_CHECKS,
        Check(k.is_present | K_WEIGHT.is_absent, "k_weight", "be absent without k", K_WEIGHT.elements),
    )
    return Op(
        name=f"{'rmsnorm_' * normalises}rope_{layout.lower()}",
        kernel="rope",
        inputs=(q, k, COS, SIN, *weights),
        outputs=tuple(
            Output(f"y_{x.name}", x.shape, (OUT_DTYPE, x), differentiable=True, own_inputs=(x, *weights[at : at + 1]))
            for at, x in enumerate((q, k))
        ),
        attrs=(*attrs, OUT_DTYPE),
        checks=TABLES_FIT + norm_checks * normalises,
        switches={"batch_axis": layout.index("B"), "head_axis": layout.index("H"), "normalises": normalises},
        shardable=(BATCH, POSITIONS, HEADS),
        # A head is short, so backward measures it again.
        backward=Backward(saves=(q, k, COS, SIN, *weights) if normalises else (COS, SIN), attrs=attrs),
    )


_PLAIN, _NORMALISED = ({each: _declared(each, normalises=norm) for each in LAYOUTS} for norm in (False, True))
OPS = (*_PLAIN.values(), *_NORMALISED.values())
_PLAIN_NAMES, _NORMALISED_NAMES = ({each: op.name for each, op in ops.items()} for ops in (_PLAIN, _NORMALISED))


def rope(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    *,
    layout: str,
    interleaved: bool = False,
    out_dtype: Dtype | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`x * cos + rotate(x) * sin` on the first R elements of each head of q and of k. The rest pass through.

    `layout` is "BSHD", "SBHD" or "BHSD", and k may have any number of heads. `cos` and `sin` are [S, R] or
    [B or 1, S, R]. `rotate` gives (-second half, first half), or (-x1, x0, -x3, x2, ...) if `interleaved`.
    Each result has `out_dtype`, else its input's dtype, under autocast too.
    """
    op = choose("rope", "layout", layout, _PLAIN_NAMES)
    return _run(op, layout, (q, k, cos, sin), interleaved, (), out_dtype)


def rmsnorm_rope(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    *,
    layout: str,
    interleaved: bool = False,
    eps: float = 1e-5,
    weight_offset: float = 0.0,
    out_dtype: Dtype | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`rope` of each head's `rmsnorm`, as in Qwen3 and Gemma 3. The weights are [D], and nothing is rounded between."""
    op = choose("rmsnorm_rope", "layout", layout, _NORMALISED_NAMES)
    return _run(op, layout, (q, k, cos, sin, q_weight, k_weight), interleaved, (eps, weight_offset), out_dtype)


def _run(
    op: str, layout: str, tensors: tuple[Any, ...], interleaved: bool, norm: tuple[float, ...], out_dtype: Dtype | None
) -> tuple[Any, Any]:
    q, k, cos, sin = tensors[:4]
    backend = backend_of(q)
    if backend.is_tensor(cos) and backend.is_tensor(sin) and backend.stock.may_need_gradient((cos, sin)):
        # The tables' gradients need q and k, which the ops do not keep.
        _check(op, backend.tracing.describe(tensors), tuple([backend.tracing.constant(each) for each in norm]))
        stock = backend.stock
        wide = [None if each is None else stock.widened(each) for each in tensors]
        formula: Any = _rmsnorm_rope_formula if norm else _rope_formula
        y_q, y_k = [y if y is None else stock.contiguous(y) for y in formula(stock, *wide, layout, interleaved, *norm)]
        return _rounded(stock, y_q, q, out_dtype), _rounded(stock, y_k, k, out_dtype)
    results = backend.call(op, *tensors, interleaved, *norm, out_dtype)
    return results[0], None if k is None else results[1]


@constant_in_graphs
def _check(op: str, tensors: tuple[Any, ...], norm: tuple[float, ...]) -> None:
    types = [tensor and abi.TensorType(tensor[0], abi.dtype_name(tensor[1])) for tensor in tensors]
    abi.infer(
        next(each for each in OPS if each.name == op), types, dict(zip(("eps", "weight_offset"), norm, strict=False))
    )


def _rounded(stock: Stock, y: Any, x: Any, out_dtype: Dtype | None) -> Any:
    return None if x is None else stock.cast(y, x.dtype if out_dtype is None else out_dtype)


def _for_heads(stock: Stock, table: Any, layout: str) -> Any:
    table = stock.viewable(table)
    for _ in range(4 - table.ndim):
        table = table.unsqueeze(0)
    return stock.permuted(table, ["HBSD".index(letter) for letter in layout])


def _rotated(stock: Stock, x: Any, cos: Any, sin: Any, layout: str, interleaved: bool) -> Any:
    library, rotary, x = stock.library, cos.shape[-1], stock.viewable(x)
    is_whole = backend_of(x).tracing.constant(rotary == x.shape[3])
    head = x if is_whole else x[:, :, :, :rotary]
    if interleaved:
        partners = library.stack([-head[:, :, :, 1::2], head[:, :, :, ::2]], 4).flatten(3)
    else:
        partners = library.concat([-head[:, :, :, rotary // 2 :], head[:, :, :, : rotary // 2]], 3)
    y = head * _for_heads(stock, cos, layout) + partners * _for_heads(stock, sin, layout)
    return y if is_whole else library.concat([y, x[:, :, :, rotary:]], 3)


def _in_one_dtype(stock: Stock, *tensors: Any) -> list[Any]:
    first = tensors[0]
    if stock.computes_in(first) and all(each is None or each.dtype == first.dtype for each in tensors):
        return list(tensors)
    return [None if each is None else stock.widened(each) for each in tensors]


def _rope_formula(
    stock: Stock, q: Any, k: Any, cos: Any, sin: Any, layout: str, interleaved: bool, out_dtype: Any = None
) -> Any:
    def embedded(x: Any) -> Any:
        wide, *tables = _in_one_dtype(stock, x, cos, sin)
        return _rounded(stock, _rotated(stock, wide, tables[0], tables[1], layout, interleaved), x, out_dtype)

    return embedded(q), None if k is None else embedded(k)


def _rmsnorm_rope_formula(
    stock: Stock,
    q: Any,
    k: Any,
    cos: Any,
    sin: Any,
    q_weight: Any,
    k_weight: Any,
    layout: str,
    interleaved: bool,
    eps: float,
    weight_offset: float,
    out_dtype: Any = None,
) -> Any:
    def embedded(x: Any, weight: Any) -> Any:
        wide, weight, *tables = _in_one_dtype(stock, x, weight, cos, sin)
        normalised = rms_norm_formula(stock, wide, weight, eps, weight_offset)
        return _rounded(stock, _rotated(stock, normalised, tables[0], tables[1], layout, interleaved), x, out_dtype)

    return embedded(q, q_weight), None if k is None else embedded(k, k_weight)


def _k_shape(shape: Extents) -> Extents:
    return (*shape[:2], max(shape[2] // 4, 1), shape[3])


def _arguments(make: Maker, shape: Extents, weights: tuple[str, ...] = ()) -> Arguments:
    """At BxSxHxD, with a quarter as many heads in k."""
    tables = {name: make.constant((1, shape[1], shape[3] // 2 * 2)) for name in ("cos", "sin")}
    heads = {"q": make.normal(shape), "k": make.normal(_k_shape(shape))}
    return heads | tables | {name: make.normal(shape[3:]) for name in weights} | {"layout": "BSHD"}


def _floor(passes: int, shape: Extents, float_bytes: int) -> float:
    return (passes * (math.prod(shape) + math.prod(_k_shape(shape))) + 4 * shape[1] * shape[3]) * float_bytes


_example = functools.partial(Example, checked=(2, 37, 8, 64), timed=(4, 2048, 32, 128), ranks=(4, 4))
FORMULAS = (
    Formula(rope, _rope_formula, _example(_arguments, floor=functools.partial(_floor, 4)), results=()),
    Formula(
        rmsnorm_rope,
        _rmsnorm_rope_formula,
        _example(
            functools.partial(_arguments, weights=("q_weight", "k_weight")),
            floor=functools.partial(_floor, 5),
            often_composed=("rms_norm",),
        ),
        results=(),
    ),
)
OP_FORMULAS = {
    op.name: functools.partial(formula.of_op, layout=layout)
    for formula, ops in zip(FORMULAS, (_PLAIN, _NORMALISED), strict=True)
    for layout, op in ops.items()
}
