"""Runs a convolution's case on a driver, which may hand it to the framework's own operators."""

from dataclasses import replace

from lightop import teller
from tests.ops.conv import cases as conv
from tests.oracle import comparison as cases


def verdict(driver, case):
    x, weight = case.tensors["x"], case.tensors["weight"]
    keeps_layout = driver.framework in ("c", "torch") and x.layout == "channels_last"
    return teller.conv2d(
        x.shape,
        weight.shape,
        dtype=x.dtype,
        device="cpu" if driver.device == "cpu" else "cuda",
        residual="residual" in case.tensors,
        channels_last=keeps_layout,
        **case.options,
    )


def is_fused(driver, case):
    """Whether it is sure to be. The teller's Python form asks about one dtype only."""
    if driver.framework == "c":
        return True
    one_dtype = len({array.dtype for array in case.tensors.values()}) == 1
    return one_dtype and not case.wanted and verdict(driver, case).profitable


def check(driver, case):
    """A fused call rounds once. The framework's own operators round after each step."""
    return cases.check(driver, case if is_fused(driver, case) else replace(case, spec=conv.UNFUSED))
