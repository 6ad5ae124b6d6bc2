"""OneFlow's autocast would narrow the inputs of any op that has a 16-bit one. lightop's keep their dtypes."""

import functools

import numpy as np
import oneflow as flow
import pytest

import lightop.oneflow as ops
from tests import drivers
from tests.ops.lattice.ragged import LOSS_FUNCTIONS, assert_same, loss_and_gradient, ragged_batch

pytestmark = pytest.mark.filterwarnings("ignore:CPU autocast is not supported")


def autocast(device):
    context = flow.autocast(device, flow.bfloat16)
    context.enabled = True  # it turns itself off on the CPU, where its casts work nonetheless
    return context


def norm_of_narrow_rows(device):
    x, weight = flow.randn(5, 64, device=device).to(flow.bfloat16), flow.rand(64, device=device)
    return lambda: ops.layernorm(x, weight, out_dtype=flow.float32)


def product_with_a_narrow_bias(device):
    (a, scale_a), (b, scale_b) = (ops.quantize_per_token(flow.randn(rows, 64, device=device)) for rows in (5, 8))
    bias = flow.randn(8, device=device).to(flow.bfloat16)
    return lambda: ops.gemm_w8a8(a, b.T, scale_a, scale_b.T, out_dtype=flow.float32, bias=bias)


@pytest.mark.parametrize("make_call", [norm_of_narrow_rows, product_with_a_narrow_bias])
def test_float32_parameters_are_not_rounded(device, make_call):
    call = make_call(device)
    with autocast(device):
        assert flow.is_autocast_enabled()
        got = call()
    np.testing.assert_array_equal(got.numpy(), call().numpy(), strict=True)


@pytest.mark.parametrize("name", LOSS_FUNCTIONS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_loss_is_float32(device, name, dtype):
    driver = drivers.make(drivers.Key("oneflow", "eager", device))
    function, arguments = functools.partial(getattr(ops, name), blank=0), ragged_batch(name).on(driver, dtype)
    with autocast(device):
        assert flow.is_autocast_enabled()
        assert function(*arguments).dtype == flow.float32
        got = loss_and_gradient(driver, function, *arguments)
    assert_same(got, loss_and_gradient(driver, function, *arguments))
