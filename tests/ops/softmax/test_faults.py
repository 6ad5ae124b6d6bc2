"""Faults that users of other softmax kernels have met, with their right values."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from tests.ops import SPECS
from tests.oracle.arrays import Array, random_array
from tests.oracle.comparison import check

ATTENTION = SPECS["scale_mask_softmax_dropout"]
# With and without dropout, since backward then differs.
each_form = pytest.mark.parametrize("p", [0.0, 0.2])


def attention(x, masked_out=None, bias=None, dtype="float32", **options):
    tensors = {"x": Array.of(x, dtype)}
    tensors |= {} if masked_out is None else {"masked_out": Array.of(masked_out, "bool")}
    tensors |= {} if bias is None else {"bias": Array.of(bias, dtype)}
    return ATTENTION.case_with(tensors, **{"p": 0.0, "scale": 1.0} | options)


@each_form
@pytest.mark.parametrize("keys", [5, 3000, 20000])
def test_a_row_with_no_kept_key_is_zeros(eager, p, keys):
    x = random_array(np.random.default_rng(0), (3, keys)).values
    hidden, bias = np.zeros_like(x), np.zeros_like(x)
    hidden[0], bias[2] = 1, -np.inf
    result = check(eager, attention(x, hidden, bias, p=p))
    for array in (result.outputs[0], *result.grads.values()):
        assert not array.values[[0, 2]].any()
        assert array.values[1].any()


def test_a_finite_mask_value_does_not_leak(driver):
    assert driver.run(attention([[-20000, 0]], [[0, 1]], dtype="float16")).outputs[0].values.tolist() == [[1, 0]]


@each_form
def test_what_a_hidden_key_holds_does_not_matter(eager, p):
    result = eager.run(attention([[1, np.nan, 2, np.inf]] * 4, [0, 1, 0, 1], p=p))
    clean = eager.run(attention([[1, 0, 2, 0]] * 4, [0, 1, 0, 1], p=p))
    for name, array in result.named().items():
        np.testing.assert_array_equal(array.values, clean.named()[name].values)


@pytest.mark.parametrize("keys", [1, 17, 4097, 16385, 140_000])
def test_any_number_of_keys(eager, keys):
    np.testing.assert_allclose(eager.run(attention(np.zeros((2, keys)))).outputs[0].values, 1 / keys, rtol=1e-6)


@pytest.mark.parametrize(
    ("queries", "keys", "want"),
    [(2, 3, [[1 / 2, 1 / 2, 0], [1 / 3] * 3]), (3, 2, [[0, 0], [1, 0], [1 / 2, 1 / 2]]), (1, 2, [[1 / 2, 1 / 2]])],
)
def test_causal_lines_the_last_query_up_with_the_last_key(eager, queries, keys, want):
    y = eager.run(attention(np.zeros((2, queries, keys)), causal=True)).outputs[0]
    np.testing.assert_allclose(y.values, [want, want], rtol=1e-6)


def test_causal_needs_an_axis_of_queries(eager):
    with pytest.raises(ValueError, match=r"lightop\.scale_mask\w+: x must have at least 2 axes.*got 1"):
        eager.run(attention(np.zeros(4)).with_options(causal=True))


@each_form
@pytest.mark.parametrize("keys", [7, 16])
def test_every_way_to_broadcast(eager, p, keys):
    whole, rng = (2, 3, 5, keys), np.random.default_rng(0)
    shapes = [*itertools.product(*((1, extent) for extent in whole)), whole[1:], whole[2:], (keys,), ()]
    x = random_array(rng, whole).values
    for mask_shape, bias_shape in zip(shapes, shapes[::-1], strict=True):
        check(eager, attention(x, rng.random(mask_shape) < 0.3, random_array(rng, bias_shape).values, p=p))


def test_a_bias_that_very_many_rows_share(eager):
    rng = np.random.default_rng(0)
    check(eager, attention(random_array(rng, (40, 2, 70, 24)).values, bias=random_array(rng, (2, 1, 24)).values))


@pytest.mark.parametrize("op", ["softmax", "log_softmax"])
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("keys", [6, 9000])
def test_extreme_logits(eager, op, dim, keys):
    rows = [np.linspace(-1, 1, keys) * scale for scale in (1e4, -1e4, 1e30, 200)]
    rows += [np.full(keys, value) for value in (-3e38, 3e38)] + [np.where(np.arange(keys) < keys - 2, -np.inf, 0)]
    check(eager, SPECS[op].case_with({"x": Array.of(np.moveaxis(np.array(rows), 1, dim))}, dim=dim))


@pytest.mark.parametrize("dim", [0, 1])
def test_plain_softmax_of_nothing_but_minus_infinity_is_nan(eager, dim):
    case = SPECS["softmax"].case_with({"x": Array.of(np.full((3, 3), -np.inf))}, dim=dim)
    assert np.isnan(eager.run(replace(case, wanted=())).outputs[0].values).all()


def test_backward_finds_the_same_huge_logits(eager):
    """It works them out again, and one rounding apart their exponentials would overflow."""
    x, bias = (random_array(np.random.default_rng(seed), (50, 64)).values * 1e12 for seed in (0, 1))
    result = eager.run(attention(x, bias=bias, scale=0.3, p=0.2))
    assert set(np.unique(result.outputs[0].values)) == {0, 1.25}
    assert not result.grads["x"].values.any()


@pytest.mark.parametrize("dim", [1, 2])
def test_over_65535_rows(eager, dim):
    check(eager, SPECS["softmax"].case((70001, 2, 2), dim=dim))
