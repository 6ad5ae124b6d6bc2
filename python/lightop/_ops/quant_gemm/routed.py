"""The formulas of the ops over experts, and their examples.

They unpack the weights and sort the routing on the host, so no graph can hold them. Given the outcome of those two
steps in place of `experts` and `topk_ids`, as the benchmark's peers are, they only multiply.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from lightop._core.backend import Dtype, backend_of
from lightop._core.formula import Arguments, Example, Extents, Maker
from lightop._core.stock import Stock

from .dense import GEMM_CHECKED, ROW_STEP, WEIGHT_STEP, dequantised, gemm_extents, quantised, small_integers, steps
from .expert_weights import ExpertWeights, pack_experts
from .packed_format import LARGEST_FP8

EXPERTS, TOP_K, GROUP_SIZE = 8, 2, 128  # of the examples


class Routes(NamedTuple):
    """The slots of `topk_ids`, sorted by expert. Those with no expert come first."""

    top_k: int
    slots: Any
    tokens: Any  # of those slots
    places: Any  # of each slot among them
    starts: list[int]  # of each expert's, and then the end


def routes_of(topk_ids: Any, experts: int) -> Routes:
    if isinstance(topk_ids, Routes):
        return topk_ids
    tensors, top_k = backend_of(topk_ids).tensors, topk_ids.shape[1]
    ids = tensors.to_numpy(topk_ids).flatten()
    slots = ids.argsort(kind="stable")
    indices = [tensors.from_numpy(each, topk_ids) for each in (slots, slots // top_k, slots.argsort())]
    return Routes(top_k, indices[0], indices[1], indices[2], ids[slots].searchsorted(range(experts + 1)).tolist())


def float_weights(stock: Stock, experts: Any, dtype: Dtype) -> Any:
    """As [experts, out, in]."""
    if not isinstance(experts, ExpertWeights):
        return experts
    from .checkpoints import unpacking

    tensors = experts._backend.tensors
    arrays: list[Any] = [None if packed is None else tensors.to_array(packed) for packed in experts._tensors]
    matrices = [
        unpacking.float_weight(experts._form, arrays[0][e], arrays[1][e], None if arrays[2] is None else arrays[2][e])
        for e in range(experts.num_experts)
    ]
    return stock.cast(stock.library.stack([tensors.from_numpy(each, experts._tensors[0]) for each in matrices]), dtype)


def rounded_rows(stock: Stock, x: Any, fp8: bool) -> Any:
    """What quantising per token leaves of them."""
    if not fp8:
        return dequantised(stock, *quantised(stock, x), x.dtype)
    x = stock.widened(x.detach())
    scale = stock.library.amax(x.abs(), [-1], True) / LARGEST_FP8
    quotients = x / (scale + stock.cast(scale == 0, x.dtype))
    step = stock.library.pow(x * 0 + 2, stock.library.log2(quotients.abs().clip(2**-6, LARGEST_FP8)).floor() - 3)
    return (quotients / step).round() * step * scale


def _routed(stock: Stock, rows: Any, routes: Routes, width: int, apply: Callable[[Any, int], Any]) -> Any:
    """Sends each slot's row through its expert, to give [tokens, top_k, width]."""
    starts, select = routes.starts, stock.library.index_select
    by_expert = select(rows, 0, routes.tokens) if rows.ndim == 2 else select(rows.flatten(0, 1), 0, routes.slots)
    parts = [
        apply(by_expert[starts[e] : starts[e + 1]], e) for e in range(len(starts) - 1) if starts[e] < starts[e + 1]
    ]
    if starts[0] or not parts:
        parts.insert(0, rows.new_zeros([starts[0], width]))
    return select(stock.library.concat(parts, 0), 0, routes.places).reshape([rows.shape[0], routes.top_k, width])


def _float_rows(stock: Stock, x: Any, experts: Any) -> Any:
    """Packed weights are never rounded to 16 bits."""
    return stock.widened(x) if isinstance(experts, ExpertWeights) else x


def float_product(stock: Stock, x: Any, experts: Any, topk_ids: Any, topk_weights: Any) -> Any:
    rows = _float_rows(stock, x, experts)
    if isinstance(experts, ExpertWeights) and experts.fp8:
        rows = rounded_rows(stock, rows, fp8=True)
    weights = float_weights(stock, experts, rows.dtype)
    routes = routes_of(topk_ids, weights.shape[0])
    y = _routed(stock, rows, routes, weights.shape[1], lambda part, e: stock.matmul(part, weights[e], True))
    return stock.cast(y if topk_weights is None else y * stock.cast(topk_weights, y.dtype).unsqueeze(-1), x.dtype)


def int8_product(stock: Stock, a: Any, scale_a: Any, out_dtype: Dtype, **others: Any) -> Any:
    return stock.cast(float_product(stock, dequantised(stock, a, scale_a, out_dtype), **others), out_dtype)


def expert_block(
    stock: Stock, x: Any, w1: Any, w2: Any, topk_weights: Any, topk_ids: Any, activation_bits: int | None
) -> Any:
    rows, bits = _float_rows(stock, x, w1), activation_bits or (16 if w1.bits == w2.bits == 4 else 8)
    first, second = float_weights(stock, w1, rows.dtype), float_weights(stock, w2, rows.dtype)

    def product(part: Any, weight: Any) -> Any:
        if bits == 8:
            part = rounded_rows(stock, part, isinstance(w1, ExpertWeights) and w1.fp8)
        return stock.matmul(part, weight, True)

    def expert(part: Any, index: int) -> Any:
        gate, up = product(part, first[index]).chunk(2, -1)
        return product(stock.functional.silu(gate) * up, second[index])

    y = _routed(stock, rows, routes_of(topk_ids, first.shape[0]), x.shape[-1], expert)
    return stock.cast((y * stock.cast(topk_weights, y.dtype).unsqueeze(-1)).sum(1), x.dtype)


def _run_length(tokens: int) -> int:
    """In the examples, runs of so many tokens share their experts."""
    return -(-tokens * TOP_K // EXPERTS)


def _active_experts(tokens: int) -> int:
    return -(-tokens // _run_length(tokens)) * TOP_K


def _topk_ids(make: Maker, tokens: int, beside: Any) -> Any:
    ids = [[token // _run_length(tokens) * TOP_K + slot for slot in range(TOP_K)] for token in range(tokens)]
    return make.stock.cast(backend_of(beside).tensors.from_integers(ids, beside), make.stock.library.int32)


def example_experts(make: Maker, count: int, outs: int, ins: int, bits: int, fp8: bool = False) -> ExpertWeights:
    size = ins if bits == 8 else GROUP_SIZE
    scale = make.stock.cast(steps(make, WEIGHT_STEP, (count, outs, -(-ins // size))), make.dtype)
    if not fp8:
        return pack_experts(small_integers(make, (count, outs, ins), 7), scale, bits=bits, group_size=size)
    draws = (make.constant((count, outs, ins), "float32") * 8).round().clip(-31, 31)
    codes = draws.abs() + 48 - 128 * make.stock.cast(draws < 0, draws.dtype)  # of magnitudes from 1/2 to 7.5
    return pack_experts(make.stock.cast(codes, make.stock.library.int8), scale, bits=8, format="fp8")


def _for_peers(stock: Stock, given: Arguments) -> Arguments:
    dtype = given["x"].dtype if "x" in given else given["out_dtype"]
    changed = {
        name: float_weights(stock, each, dtype) for name, each in given.items() if isinstance(each, ExpertWeights)
    }
    if "a" in given:
        changed |= {"a": stock.cast(dequantised(stock, given["a"], given["scale_a"], dtype), dtype), "scale_a": None}
    return changed | {"topk_ids": routes_of(given["topk_ids"], EXPERTS)}


def _example(
    arguments: Callable[[Maker, Extents], Arguments], timed: Extents, floor: Callable[[Extents, int], float]
) -> Example:
    return Example(arguments, GEMM_CHECKED, timed, (2, 3), floor, for_peers=_for_peers)


def product_example(weight_bits: int, activation_bits: int, fp8: bool = False) -> Example:
    def arguments(make: Maker, shape: Extents) -> Arguments:
        m, k, n = gemm_extents(shape)
        if activation_bits == 8:
            a, scale_a = small_integers(make, (m, k), 127), steps(make, ROW_STEP, (m, 1))
            rows = {"a": a, "scale_a": scale_a, "out_dtype": make.dtype}
        elif fp8:  # nearly every row reaches 7, and is then quantised exactly
            rows = {"x": (a := make.stock.cast((make.constant((m, k), "float32") * 8).round().clip(-7, 7), make.dtype))}
        else:
            rows = {"x": (a := make.constant((m, k)))}
        return rows | {
            "experts": example_experts(make, EXPERTS, n, k, weight_bits, fp8),
            "topk_ids": _topk_ids(make, m, a),
        }

    def floor(shape: Extents, float_bytes: int) -> float:
        m, k, n = gemm_extents(shape)
        rows = m * k * (1 if activation_bits == 8 else float_bytes)
        return rows + _active_experts(m) * n * k * weight_bits / 8 + m * TOP_K * n * float_bytes

    return _example(arguments, (16, 2048, 1536), floor)


def block_example() -> Example:
    def arguments(make: Maker, shape: Extents) -> Arguments:
        m, k, n = gemm_extents(shape)
        x, weights = (
            make.constant((m, k)),
            {"w1": example_experts(make, EXPERTS, 2 * n, k, 4), "w2": example_experts(make, EXPERTS, k, n, 4)},
        )
        routing = {"topk_weights": steps(make, 1 / TOP_K, (m, TOP_K)), "topk_ids": _topk_ids(make, m, x)}
        return {"x": x, **weights, **routing, "activation_bits": 16}

    def floor(shape: Extents, float_bytes: int) -> float:
        m, k, n = gemm_extents(shape)
        return 2 * m * k * float_bytes + _active_experts(m) * 3 * n * k / 2

    return _example(arguments, (16, 2048, 768), floor)
