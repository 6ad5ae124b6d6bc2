"""Faults that can touch the elementwise ops, with their right values."""

import math
from dataclasses import replace

import numpy as np
import pytest

from tests.ops import SPECS
from tests.oracle.arrays import FLOATS, Array
from tests.oracle.comparison import check

GATES = {"swiglu": {}, "geglu": {"approximate": "none"}, "geglu by tanh": {"approximate": "tanh"}}


def gated(kind, gate, dtype="float32"):
    """The activation alone, with its slope as the gate's gradient."""
    ones = Array.of(np.ones(np.shape(gate)), dtype)
    case = SPECS[kind.split()[0]].case_with({"gate": Array.of(gate, dtype), "up": ones}, **GATES[kind])
    return replace(case, grads=(ones,))


@pytest.mark.parametrize(
    ("kind", "values", "slopes"),
    [
        ("swiglu", [-0.268941, 0, 1.761594], [0.072329, 0.5, 1.090784]),
        ("geglu", [-0.158655, 0, 1.954500], [-0.083315, 0.5, 1.085232]),
        ("geglu by tanh", [-0.158808, 0, 1.954598], [-0.082964, 0.5, 1.086099]),
    ],
)
def test_known_values(eager, kind, values, slopes):
    result = eager.run(gated(kind, [-1, 0, 2]))
    np.testing.assert_allclose(result.outputs[0].values, values, atol=1e-6)
    np.testing.assert_allclose(result.grads["gate"].values, slopes, atol=1e-6)


@pytest.mark.parametrize("kind", GATES)
@pytest.mark.parametrize("dtype", FLOATS)
def test_every_magnitude(eager, kind, dtype):
    magnitudes = np.concatenate(
        [np.linspace(0, 20, 2000), np.geomspace(1e-30, 6e4 if dtype == "float16" else 1e12, 2000)]
    )
    check(eager, gated(kind, [magnitudes, -magnitudes], dtype))


def test_gelus_tail_does_not_cancel(eager):
    x = np.linspace(-12, -3, 100).astype(np.float32)
    want = [value * math.erfc(-value / math.sqrt(2)) / 2 for value in x.tolist()]
    np.testing.assert_allclose(eager.run(gated("geglu", x)).outputs[0].values, want, rtol=2e-4)


def test_the_first_half_is_the_gate(eager):
    case = SPECS["bias_swiglu"].case_with({"x": Array.of([[1, 0, 3, 5]]), "bias": Array.of([1, -1, 0, 2])})
    np.testing.assert_allclose(eager.run(case).outputs[0].values, [[3 * 1.761594, 7 * -0.268941]], atol=1e-5)


def test_an_odd_width_has_no_halves(eager):
    case = SPECS["bias_swiglu"].case(without=("bias",)).with_tensors(x=Array(np.ones((2, 7))))
    with pytest.raises(ValueError, match=r"lightop\.bias_swiglu: the last axis of x must have an even extent, got 7"):
        eager.run(case)


@pytest.mark.parametrize("op", ["bias_dropout_add", "bias_gelu"])
def test_a_long_sum_for_the_bias_stays_accurate_in_16_bits(eager, op):
    check(eager, SPECS[op].case((5000, 12), "bfloat16"))


@pytest.mark.parametrize("op", ["droppath", "bias_swiglu"])
def test_over_65535_rows_and_samples(eager, op):
    check(eager, SPECS[op].case((70001, 2)))


@pytest.mark.parametrize("act", ["quick_gelu", "mish", "squared_relu"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_feed_forward_activations_at_every_magnitude(eager, act, dtype):
    magnitudes = np.concatenate([np.linspace(0, 30, 2000), np.geomspace(1e-15, 1e12, 2000)])
    check(eager, SPECS["bias_act"].case_with({"x": Array.of([magnitudes, -magnitudes], dtype)}, act=act))


def test_a_small_scale_survives_its_sum_with_one(eager):
    tensors = {"x": Array.of([[[1]]], "bfloat16"), "scale": Array.of([[2**-10]], "bfloat16")}
    assert eager.run(SPECS["modulate"].case_with(tensors, out_dtype="float32")).outputs[0].values == 1 + 2**-10
