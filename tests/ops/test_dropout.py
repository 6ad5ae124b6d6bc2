"""Masks drawn from the framework's generator. Those of an integer seed are checked exactly by test_values.py."""

import functools

import numpy as np
import pytest

from tests.ops import RANDOM_SPECS
from tests.oracle.comparison import assert_matches, expected

each_op = pytest.mark.parametrize("spec", RANDOM_SPECS.values(), ids=str)


def probe(spec, **options):
    tensors, read_mask = spec.mask_probe()
    return spec.case_with(tensors, **options), lambda result: read_mask(result.outputs)


def assert_rate(events, rate):
    """Within five standard deviations. The seeds are fixed, so this cannot be flaky."""
    assert abs(events.mean() - rate) < 5 * np.sqrt(rate * (1 - rate) / events.size)


@each_op
@pytest.mark.parametrize("p", [0.1, 0.5, 0.9])
def test_statistics(eager, spec, p):
    masks = []
    for seed in (0, 1):
        case, mask_of = probe(spec, p=p, seed=seed)
        masks.append(mask_of(eager.run(case)))
    dropped, other = (~mask.ravel() for mask in masks)
    assert_rate(dropped, p)
    assert_rate(dropped & other, p * p)
    for lag in (1, 2, 8, masks[0].shape[-1]):
        pairs = dropped[: dropped.size // (2 * lag) * 2 * lag].reshape(-1, 2, lag)
        assert_rate(pairs[:, 0] & pairs[:, 1], p * p)


@each_op
def test_each_step_draws_a_new_mask_and_backward_uses_it(framework, spec):
    framework.seed(3)
    case, mask_of = probe(spec, p=0.5, seed=None)
    step = framework.prepare_case(case)
    results = [step(), step()]
    for result in results:
        assert_rate(mask_of(result), 0.5)
        assert_matches(result, expected(case, lambda shape, result=result: mask_of(result), framework.device))
    assert_rate(mask_of(results[0]) == mask_of(results[1]), 0.5)


@each_op
def test_the_frameworks_seed_repeats_the_masks(framework, spec):
    case, mask_of = probe(spec, p=0.5, seed=None)

    def mask_after(seed):
        framework.seed(seed)
        return mask_of(framework.run(case))

    first = mask_after(11)
    assert (first == mask_after(11)).all()
    assert_rate(first == mask_after(12), 0.5)


@each_op
def test_two_identical_calls_draw_different_masks(framework, spec):
    framework.seed(5)
    tensors, read_mask = spec.mask_probe()
    op = functools.partial(getattr(framework.api, spec.name), **spec.options | {"p": 0.5, "seed": None})

    def twice(**tensors):
        first, second = op(**tensors), op(**tensors)
        return first + second if isinstance(first, tuple) else (first, second)

    outputs = framework.prepare(twice, tensors)().outputs
    assert_rate(read_mask(outputs) == read_mask(outputs[len(outputs) // 2 :]), 0.5)


def test_nothing_is_drawn_when_nothing_is_dropped(eager_framework):
    spec = RANDOM_SPECS["ln_dropout"]
    case, mask_of = probe(spec, p=0.5, seed=None)
    eager_framework.seed(1)
    first = mask_of(eager_framework.run(case))
    eager_framework.seed(1)
    eager_framework.run(case.with_options(training=False))
    eager_framework.run(case.with_options(p=0.0))
    assert (first == mask_of(eager_framework.run(case))).all()
