"""The attention oracle's written-out gradients are right, and its bounds are tight enough to expose a fault."""

import numpy as np
import pytest

from tests.ops.attention.cases import case
from tests.oracle.arrays import Array
from tests.oracle.autodiff import Variable, gradients
from tests.oracle.comparison import Result, assert_matches, expected
from tests.oracle.philox import kept

EVERYTHING = {"layout": "BHSD", "bias": "1HQK", "relative": True, "p": 0.25}


def test_gradients_equal_those_of_automatic_differentiation():
    call = case((2, 3, 1, 5, 4), "float32", kv_heads=1, scale=0.7, **EVERYTHING)
    variables = {name: Variable(array.values) for name, array in call.tensors.items()}
    q, k, v, bias, relative = variables.values()
    logits = (q * k).sum(3).moveaxis(3, 2) * 0.7 + bias + relative.reshape((3, 1, 5))
    exponentials = logits.apply("exp")
    weights = exponentials * exponentials.sum(3) ** -1 * (kept(logits.shape, 0.25, 7) / 0.75)
    y = (weights.moveaxis(3, 2) * v).sum(2)
    answers = expected(call)
    np.testing.assert_allclose(answers["output 0"][0].value, y.data.value, atol=1e-14)
    for name, grad in zip(variables, gradients([y], [call.grads[0].values], list(variables.values())), strict=True):
        np.testing.assert_allclose(answers[f"grad {name}"][0].value, grad.value, atol=1e-14)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_one_lost_key_among_many_is_seen_in_every_result(dtype):
    call = case((1, 2, 70, 137, 32), dtype, **EVERYTHING)
    faulty = expected(call.with_tensors(masked_out=Array(np.eye(137)[64], "bool")))
    for name, (want, _) in expected(call, device="cuda").items():
        with pytest.raises(AssertionError, match="values are wrong"):
            assert_matches(Result([Array.of(faulty[name][0].value, dtype)], {}), {"output 0": (want, dtype)})
