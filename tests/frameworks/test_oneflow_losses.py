"""The losses under OneFlow's autocast. oneflow_two_ranks.py has their global tensors."""

import functools

import oneflow as flow
import pytest

import lightop.oneflow as ops
from harness import drivers
from harness.ragged import LOSS_FUNCTIONS, assert_same, loss_and_gradient, ragged_batch


@pytest.mark.filterwarnings("ignore:CPU autocast is not supported")
@pytest.mark.parametrize("name", LOSS_FUNCTIONS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_under_autocast_the_loss_is_float32(device, name, dtype):
    driver = drivers.make(drivers.Key("oneflow", "eager", device))
    function, arguments = functools.partial(getattr(ops, name), blank=0), ragged_batch(name).on(driver, dtype)
    autocast = flow.autocast(device, flow.bfloat16)
    autocast.enabled = True  # it turns itself off on the CPU, where its casts work nonetheless
    with autocast:
        assert flow.is_autocast_enabled()
        assert function(*arguments).dtype == flow.float32
        got = loss_and_gradient(driver, function, *arguments)
    assert_same(got, loss_and_gradient(driver, function, *arguments))
