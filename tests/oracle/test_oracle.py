"""The oracle is checked too: its derivatives, its generator, its rounding, and that it can fail."""

import numpy as np
import pytest

from tests.ops import SPECS
from tests.oracle import philox
from tests.oracle.arrays import Array, round_to
from tests.oracle.comparison import Result, assert_matches, expected


@pytest.mark.parametrize(
    ("spec", "options"),
    [
        (spec, options)
        for spec in SPECS.values()
        for options in (*spec.forms, *(v for v in spec.variants if "act" in v))
    ],
    ids=str,
)
def test_gradients_match_finite_differences(spec, options):
    case = spec.case_like((4, 6, 5), "float64", **options)
    answers = expected(case)

    def loss(name, step):
        moved = expected(case.with_tensors(**{name: Array(case.tensors[name].values + step, "float64")}))
        return sum((moved[f"output {i}"][0].value * grad.values).sum() for i, grad in enumerate(case.grads))

    for name in case.wanted:
        step = 1e-6 * np.random.default_rng(0).standard_normal(case.tensors[name].shape)
        predicted = (answers[f"grad {name}"][0].value * step).sum()
        assert (loss(name, step) - loss(name, -step)) / 2 == pytest.approx(predicted, rel=1e-6)


@pytest.mark.parametrize(
    ("counter", "key", "words"),
    [  # Random123's known answers
        ([0] * 4, [0] * 2, [0x5F6FB709, 0x0D893F64, 0x4F121F81, 0x4F730A48]),
        ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x5207DDC2, 0x45165E59, 0x4D8EE751, 0x8C52F662]),
    ],
)
def test_philox(counter, key, words):
    assert philox.philox4x32_7(counter, key).tolist() == words


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_rounding_matches_numpy(dtype):
    rng = np.random.default_rng(0)
    values = rng.standard_normal(10000) * 10.0 ** rng.integers(-45, 40, 10000)
    np.testing.assert_array_equal(round_to(values, dtype), values.astype(dtype))


@pytest.mark.parametrize("spec", SPECS.values(), ids=str)
@pytest.mark.parametrize(("dtype", "error"), [("float32", 1e-4), ("float16", 2**-9), ("bfloat16", 2**-6)])
def test_a_small_error_in_any_result_is_noticed(spec, dtype, error):
    """In one of the two small shapes, since the bounds grow with the length of a sum."""
    noticed = [errors_noticed(spec.strictest.case(shape, dtype), error) for shape in spec.shapes[:2]]
    assert noticed[0] | noticed[1] == expected(spec.case()).keys()


def errors_noticed(case, error):
    answers, noticed = expected(case), set()

    def result(spoilt):
        arrays = {name: Array.of(a.value * (1 + error * (name == spoilt)), own) for name, (a, own) in answers.items()}
        outputs = [arrays.pop(f"output {index}") for index in range(len(case.grads))]
        return Result(outputs, {name: arrays.pop(f"grad {name}") for name in case.wanted}, arrays)

    assert_matches(result(None), answers)
    for name in answers:
        try:
            assert_matches(result(name), answers)
        except AssertionError:
            noticed.add(name)
    return noticed
