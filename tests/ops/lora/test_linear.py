"""`lora_linear` against the oracle, and the precision of float32 adapters."""

from dataclasses import replace

import numpy as np
import pytest

from tests.ops import SPECS
from tests.ops.lora.cases import LINEAR, Shape
from tests.oracle.arrays import FLOATS, Array
from tests.oracle.comparison import check, expected

SHAPE = Shape((3, 7), 40, 24, 4)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("without", [(), ("bias",)])
def test_a_frozen_layer_with_float32_adapters(framework, dtype, without):
    case = LINEAR.case(SHAPE, dtype, dict.fromkeys("ab", "float32"), without)
    check(framework, replace(case, wanted=("x", "a", "b")))


@pytest.mark.parametrize("wanted", [("x", "weight", "a", "b", "bias"), ("a",), ("b",), ("x",), ()])
def test_some_gradients(eager_framework, wanted):
    check(eager_framework, replace(LINEAR.case(SHAPE, "bfloat16"), wanted=wanted))


@pytest.mark.parametrize("layout", ["transposed", "padded_rows", "misaligned"])
def test_strides(eager_framework, layout):
    case = LINEAR.case(SHAPE, "float16", without=("bias",)).laid_out(layout)
    check(eager_framework, replace(case, wanted=("x", "a", "b")))


@pytest.mark.parametrize(
    ("name", "array", "error", "message"),
    [
        ("weight", Array(np.ones((40, 24))), ValueError, r"weight must have shape \[24, 40\], got \[40, 24\]"),
        ("bias", Array(np.ones(1)), ValueError, r"bias must have shape \[24\], got \[1\]"),
        ("weight", Array(np.ones((24, 40)), "int32"), TypeError, "weight must be float32, float16 or bfloat16"),
    ],
)
def test_bad_arguments(eager_framework, name, array, error, message):
    with pytest.raises(error, match=rf"lightop\.lora_linear: {message}"):
        eager_framework.run(replace(LINEAR.case(SHAPE), wanted=()).with_tensors(**{name: array}))


@pytest.mark.parametrize("rank", [8, 32])
def test_float32_adapters_keep_more_than_the_precision_of_x(eager, rank):
    case = SPECS["lora"].case(Shape((50,), 96, 72, rank), "bfloat16", dict.fromkeys("ab", "float32"))
    got, want = eager.run(case).named(), expected(case)
    for name in ("grad a", "grad b"):
        exact = want[name][0].value
        assert np.abs(got[name].values - exact).max() < 2**-14 * np.abs(exact).max()
