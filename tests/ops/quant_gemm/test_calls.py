"""What the functions add to the quantised ops: checks of ids, numbers as scales, and the rule on gradients."""

import numpy as np
import pytest

from tests.ops.quant_gemm.checkpoints import Experts, on_device
from tests.oracle.arrays import Array


def calls(driver):
    """Each MoE function, from float rows [M, 64] and ids [M, 2] over three experts."""
    api, dtype = driver.api, driver.library.float32
    wide, narrow = (Experts.random((3, 128, 64), bits).packed(driver) for bits in (8, 4))
    second = Experts.random((3, 64, 64)).packed(driver)
    return {
        "moe_gemm_w8a8": lambda x, ids: api.moe_gemm_w8a8(*api.quantize_per_token(x), wide, ids, out_dtype=dtype),
        "moe_gemm_w4a8": lambda x, ids: api.moe_gemm_w4a8(*api.quantize_per_token(x), narrow, ids, out_dtype=dtype),
        "moe_gemm_w4a16": lambda x, ids: api.moe_gemm_w4a16(x, narrow, ids),
        "fused_experts": lambda x, ids: api.fused_experts(x, narrow, second, x[:, :2], ids),
    }


@pytest.mark.parametrize("wrong", [3, -2])
def test_a_wrong_id_raises_on_eager_cpu_calls_and_gives_nan_elsewhere(framework, wrong):
    arrays = {"x": Array(np.ones((2, 64))), "ids": Array(np.array([[2.0, -1], [wrong, wrong]]), "int64")}
    for name, function in calls(framework).items():
        step = framework.prepare(function, arrays)
        if framework.device == "cpu" and not framework.traced:
            with pytest.raises(ValueError, match=rf"lightop\.{name}: topk_ids must be from 0 to 2, .* got {wrong}$"):
                step()
        else:
            y = step().outputs[0].values
            assert np.isfinite(y[0]).all()
            assert np.isnan(y[1]).all()


def test_experts_must_be_packed(eager_framework):
    x, ids = eager_framework.tensor(Array(np.ones((2, 64)))), on_device(eager_framework, np.zeros((2, 1), np.int32))
    with pytest.raises(TypeError, match=r"lightop\.moe_gemm_w4a16: experts must be the ExpertWeights .* got Tensor"):
        eager_framework.api.moe_gemm_w4a16(x, x, ids)
    with pytest.raises(TypeError, match=r"lightop\.fused_experts: w1 must be a tensor, or .*Weights .* got NoneType"):
        eager_framework.api.fused_experts(x, None, None, x, ids)


def test_numbers_as_scales_and_a_transposed_weight(framework):
    a, weight = np.arange(-6.0, 6).reshape(3, 4), np.arange(-9.0, 11).reshape(5, 4)

    def product(a, weight):
        return framework.api.gemm_w8a8(a, weight.T, 0.25, 3, out_dtype=framework.library.float32)

    (y,) = framework.prepare(product, {"a": Array(a, "int8"), "weight": Array(weight, "int8")})().outputs
    np.testing.assert_array_equal(y.values, a @ weight.T * 0.75)


def test_a_transposed_weight_is_refused_in_the_callers_terms(eager_framework):
    a, weight = (on_device(eager_framework, np.ones(shape, np.int8)) for shape in [(3, 4), (5, 6)])
    with pytest.raises(ValueError, match=r"lightop\.gemm_w8a8: b must have shape \[4, channels\], got \[6, 5\]"):
        eager_framework.api.gemm_w8a8(a, weight.T, 1.0, 1.0, out_dtype=eager_framework.library.float32)


def test_rows_that_require_a_gradient_run_and_refuse_to_give_one(eager_framework):
    linear = eager_framework.place(eager_framework.api.nn.W8A8Linear(64, 8))
    ids = on_device(eager_framework, np.zeros((2, 2), np.int32))
    for function in (*calls(eager_framework).values(), lambda x, ids: linear(x)):
        x = eager_framework.tensor(Array(np.ones((2, 64))), requires_grad=True)
        y = function(x, ids)
        assert np.isfinite(eager_framework.to_numpy(y)).all()
        with pytest.raises(RuntimeError, match=r"lightop\.\w+ has no gradient"):
            (y.sum() + x.sum()).backward()
