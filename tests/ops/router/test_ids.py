"""The experts that `moe_route` chooses. The generic checks see only their weights."""

import numpy as np
import pytest

from lightop._ops import OPS
from tests.ops.router.cases import GROUPED, MOE_ROUTE, attributes, choice
from tests.oracle.arrays import Array


def ids_of(c_abi, tensors, **options):
    return c_abi.call(OPS["moe_route"], tensors, attributes(MOE_ROUTE.options | options))["topk_ids"]


def wanted_ids(case):
    values = {"bias": None} | {name: array.values for name, array in case.tensors.items()}
    return choice(**values, **case.options)[0]


@pytest.mark.parametrize("without", [(), ("bias",)])
@pytest.mark.parametrize("form", MOE_ROUTE.forms, ids=["normalised", "plain", "grouped"])
def test_the_best_come_first(c_abi, form, without):
    for shape in MOE_ROUTE.shapes:
        case = MOE_ROUTE.case(shape, "bfloat16", without=without, **form)
        np.testing.assert_array_equal(ids_of(c_abi, case.tensors, **case.options).values, wanted_ids(case))


@pytest.mark.parametrize("options", [{}, GROUPED])
@pytest.mark.parametrize("value", [0.0, -np.inf, np.inf, np.nan])
def test_ties_go_to_the_lower_ids(c_abi, value, options):
    assert ids_of(c_abi, {"logits": Array(np.full((3, 80), value))}, **options).values.tolist() == [[0, 1, 2, 3]] * 3


def test_logits_whose_scores_saturate_keep_their_order(c_abi):
    logits = Array.of([[100, 300, -300, 200, -200]])
    for score in ("softmax", "sigmoid"):
        assert ids_of(c_abi, {"logits": logits}, score=score).values.tolist() == [[1, 3, 0, 4]]


def test_a_closed_group_loses_even_to_negative_keys(c_abi):
    tensors = {"logits": Array(np.zeros((1, 4))), "bias": Array.of([-2, -9, -3, -4])}
    options = {"top_k": 2, "score": "sigmoid", "groups": 2, "top_groups": 1}
    assert ids_of(c_abi, tensors, **options).values.tolist() == [[0, 1]]
    assert ids_of(c_abi, tensors, **options, group_top_k=2).values.tolist() == [[2, 3]]


def test_each_framework_gets_them_in_int64_and_trains_no_bias(eager_framework):
    case = MOE_ROUTE.case(**GROUPED)
    tensors = {name: eager_framework.tensor(array, name == "bias") for name, array in case.tensors.items()}
    weights, ids = eager_framework.api.moe_route(**tensors, **case.options)
    assert not eager_framework.api._backend.wants_gradient(weights)
    assert eager_framework.array(ids).dtype == "int64"
    np.testing.assert_array_equal(eager_framework.array(ids).values, wanted_ids(case))
