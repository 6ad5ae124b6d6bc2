"""Workloads for the quantised ops, at MxK or MxKxN. The peers multiply the same values as floats.

Those are small integers times a power of two, so they lose nothing to quantisation.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from .workload import Primitives, Shape, Tensors, Workload

EXPERTS, TOP_K, GROUP_SIZE = 8, 2, 128
_ROW_STEP, _WEIGHT_STEP = 1 / 32, 1 / 128
_EXACT = {
    "x": lambda normal: (normal / _ROW_STEP).round().clip(-127, 127) * _ROW_STEP,
    **dict.fromkeys(("weight", "w2"), lambda normal: (normal * 2).round().clip(-7, 7) * _WEIGHT_STEP),
}


def _extents(shape: Shape) -> tuple[int, int, int]:
    return shape[0], shape[1], shape[-1]


def _shares(tokens: int) -> list[tuple[slice, range]]:
    """Runs of tokens, each with its experts. A peer then has no routing to pay for."""
    size = -(-tokens * TOP_K // EXPERTS)
    starts = range(0, tokens, size)
    return [(slice(start, start + size), range(i * TOP_K, (i + 1) * TOP_K)) for i, start in enumerate(starts)]


def _routed(use: Primitives, x: Any, expert: Callable[[Any, int], Any]) -> Any:
    parts = [use.library.stack([expert(x[rows], each) for each in chosen], 1) for rows, chosen in _shares(x.shape[0])]
    return use.library.concat(parts, 0)


def _quantize(use: Primitives, t: Tensors, p: float) -> Any:
    return (t["x"] / (use.library.amax(t["x"].abs(), [-1], True) / 127)).round()


def _dense(use: Primitives, t: Tensors, p: float) -> Any:
    return use.linear(t["x"], t["weight"])


def _moe(use: Primitives, t: Tensors, p: float) -> Any:
    return _routed(use, t["x"], lambda rows, expert: use.linear(rows, t["weight"][expert]))


def _block(use: Primitives, t: Tensors, p: float) -> Any:
    def swiglu(rows: Any, expert: int) -> Any:
        gate, up = use.linear(rows, t["weight"][expert]).chunk(2, -1)
        return use.linear(use.functional.silu(gate) * up, t["w2"][expert])

    return _routed(use, t["x"], swiglu).mean(1)


def _bind(op: str, host: Any, t: Tensors) -> Callable[[], Any]:
    x, api = t["x"], host.api
    if op == "quantize_per_token":
        return lambda: api.quantize_per_token(x)[0]

    def tensor(array: Any) -> Any:
        return api._backend.tensors.from_numpy(array, x)

    def integers(values: Any, step: float) -> Any:
        return (values / step).to(host.library.int8)

    def steps(step: float, *shape: int) -> Any:
        return tensor(np.full(shape, step, np.float32))

    def packed(weight: Any) -> Any:
        _, outs, ins = weight.shape
        bits, size = (8, ins) if "w8" in op else (4, GROUP_SIZE)
        scale = steps(_WEIGHT_STEP, EXPERTS, outs, -(-ins // size)).to(x.dtype)
        return api.pack_experts(integers(weight, _WEIGHT_STEP), scale, bits=bits, group_size=size)

    tokens = x.shape[0]
    a, scale_a = integers(x, _ROW_STEP), steps(_ROW_STEP, tokens, 1)
    if op == "gemm_w8a8":
        b, scale_b = integers(t["weight"], _WEIGHT_STEP).T, steps(_WEIGHT_STEP, t["weight"].shape[0])
        return functools.partial(api.gemm_w8a8, a, b, scale_a, scale_b, out_dtype=x.dtype)
    ids = tensor(np.array([chosen for rows, chosen in _shares(tokens) for _ in range(tokens)[rows]], np.int32))
    if op == "fused_experts":
        return functools.partial(
            api.fused_experts, x, packed(t["weight"]), packed(t["w2"]), steps(1 / TOP_K, tokens, TOP_K), ids
        )
    if op == "moe_gemm_w4a16":
        return functools.partial(api.moe_gemm_w4a16, x, packed(t["weight"]), ids)
    return functools.partial(getattr(api, op), a, scale_a, packed(t["weight"]), ids, out_dtype=x.dtype)


def _workload(op: str, formula: Callable[[Primitives, Tensors, float], Any], default_shape: Shape) -> Workload:
    def tensor_shapes(shape: Shape) -> dict[str, Shape]:
        m, k, n = _extents(shape)
        by_formula: dict[object, dict[str, Shape]] = {
            _dense: {"weight": (n, k)},
            _moe: {"weight": (EXPERTS, n, k)},
            _block: {"weight": (EXPERTS, 2 * n, k), "w2": (EXPERTS, k, n)},
        }
        return {"x": (m, k)} | by_formula.get(formula, {})

    def floor_bytes(shape: Shape, float_bytes: int) -> float:
        """Of the rows, the weights in use and the result."""
        m, k, n = _extents(shape)
        rows, active = m * k * (1 if op.endswith("a8") else float_bytes), len(_shares(m)) * TOP_K
        by_formula: dict[object, float] = {
            _quantize: m * k,
            _dense: n * k + m * n * float_bytes,
            _moe: active * n * k * (1 if "w8" in op else 0.5) + m * TOP_K * n * float_bytes,
            _block: active * 3 * n * k * 0.5 + rows,
        }
        return rows + by_formula[formula]

    options: dict[str, Any] = {"constants": _EXACT, "min_rank": 2, "max_rank": 3, "floor_bytes": floor_bytes}
    return Workload(op, tensor_shapes, formula, 0, default_shape, bind=functools.partial(_bind, op), **options)


QUANTIZED = (
    _workload("quantize_per_token", _quantize, (2048, 3072)),
    _workload("gemm_w8a8", _dense, (32, 3072, 3072)),
    *(_workload(op, _moe, (16, 2048, 1536)) for op in ("moe_gemm_w8a8", "moe_gemm_w4a8", "moe_gemm_w4a16")),
    _workload("fused_experts", _block, (16, 2048, 768)),
)
