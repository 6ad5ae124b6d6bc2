"""Tuning may choose any tactic that a problem offers, so each must be right, not only the rule's."""

import pytest

from lightop._tools.tune import convolution as tuned
from lightop._tools.tune import tuner
from lightop._tools.tune.convolution import last_trial, on_trial
from lightop._tools.tune.devices import DEVICES
from tests.ops.conv.cases import CONV, DENSE, DEPTHWISE, Problem, depthwise
from tests.oracle.comparison import assert_matches, expected

# Each block of a persistent grid takes several tiles, with different filters, and each ring turns several times.
LONG_WALKS = (Problem(9, 60, 8, 200), Problem(3, 9, 136, 72, 3, 1, 1), depthwise(40, 30, 72, 3, 1, 1))


def check_every_tactic(driver, case):
    answers = expected(case)
    with on_trial(""):
        driver.run(case)
    tactics = last_trial()[1]
    assert tactics[-1] == "baseline"
    for tactic in tactics:
        with on_trial(tactic):
            assert_matches(driver.run(case), answers, f"{tactic} with {case.options}")


def dtypes_of(driver):
    return ["float32"] if driver.device == "cpu" else ["float16", "bfloat16"]


@pytest.mark.parametrize("half", range(2))
def test_shapes(device_kernels, half):
    for index, problem in enumerate(CONV.shapes[half::2]):
        dtype, without = dtypes_of(device_kernels)[-half], [(), ("residual",), CONV.optional][index % 3]
        check_every_tactic(device_kernels, CONV.case(problem, dtype, without=without, act="silu"))


@pytest.mark.parametrize("problem", [DENSE, DEPTHWISE], ids=["dense", "depthwise"])
def test_every_activation(device_kernels, problem):
    for index, variant in enumerate(CONV.variants):
        dtype = dtypes_of(device_kernels)[-(index % 2)]
        check_every_tactic(device_kernels, CONV.case(problem, dtype, **variant))


@pytest.mark.cuda
@pytest.mark.parametrize("problem", LONG_WALKS, ids=["pointwise", "dense", "depthwise"])
def test_long_walks(device_kernels, problem):
    check_every_tactic(device_kernels, CONV.case(problem, "bfloat16", act="relu"))


@pytest.mark.cuda
def test_the_tuner_accepts_every_gpu_tactic(device_kernels):
    fields = (
        "batch=2 height=9 width=9 in=64 out=64 out_height=9 out_width=9 kernel_h=3 kernel_w=3 stride_h=1 stride_w=1 "
        "pad_top=1 pad_left=1 dilation_h=1 dilation_w=1 lanes=0 residual=1"
    )
    for dtype, groups in [("float16", 1), ("bfloat16", 64)]:
        problem = tuned.Problem.from_key(f"conv cuda any {dtype} {fields} groups={groups}")
        convolution = tuned.Convolution(problem, DEVICES["cuda"]())
        assert tuner.sound_tactics(convolution) == convolution.tactics[:-1] != []
        assert tuner.best_tactic(convolution) in convolution.tactics[:-1]
