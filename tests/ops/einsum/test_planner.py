"""The einsum parser and planner against NumPy, which also runs the plans."""

import re
import string

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightop._ops.einsum.draft import Draft
from lightop._ops.einsum.layout import ABILITIES, Layout, is_matrix_batch
from lightop._ops.einsum.plain import plain_product
from lightop._ops.einsum.planner import Plan, make_plan
from lightop._ops.einsum.steps import Copy
from lightop._tools.explain_einsum import flops
from tests.ops.einsum.problems import (
    EMPTY,
    NOTATION,
    WIDE_INTERMEDIATES,
    Problem,
    problems,
    published_problems,
    with_extents,
)

each_framework = pytest.mark.parametrize("abilities", ABILITIES.values(), ids=ABILITIES)


class StrictKit:
    """Refuses whatever a framework would copy behind the plan's back, or could not hold."""

    def __init__(self, abilities):
        self.abilities = abilities

    def held(self, x):
        assert x.ndim <= self.abilities.max_rank
        assert self.abilities.reads_strides or x.flags.c_contiguous
        return x

    def reshape(self, x, shape):
        y = x.reshape(shape)
        assert np.may_share_memory(x, y)
        return self.held(y)

    def view(self, x, dims):
        return self.held(x.transpose(dims))

    def permute(self, x, dims):
        return self.held(x.transpose(dims).copy())

    def diagonal(self, x, offset, first, second):
        y = x.diagonal(offset, first, second)
        return y if self.abilities.reads_strides else y.copy()

    def sum_over(self, x, dims):
        return np.array(x.sum(dims), order="C")

    def multiply(self, left, right):
        assert left.ndim == right.ndim
        return self.held(np.array(left * right, order="C"))

    def matmul(self, left, right, *flags):
        for x in (left, right):
            assert x.shape[-1] == 1 or x.strides[-1] == x.itemsize
        left, right = (x.swapaxes(-1, -2) if flag else x for x, flag in zip((left, right), flags, strict=True))
        return self.held(np.ascontiguousarray(left @ right))

    def guard_gradient(self, x, batch_rank, row_rank):
        assert is_matrix_batch(x.shape, element_strides(x), batch_rank, row_rank)
        return x

    def zeros_from(self, operands, shape):
        return np.zeros(shape)


def element_strides(x):
    return tuple(stride // x.itemsize for stride in x.strides)


def plan_for(problem, abilities=ABILITIES["torch"]):
    return make_plan(problem.equation, tuple(map(tuple, problem.shapes)), (None,) * len(problem.shapes), abilities)


def check(problem, abilities, operands=None, wanted=None):
    operands = operands or problem.operands()
    shapes, strides = tuple(x.shape for x in operands), tuple(map(element_strides, operands))
    got = make_plan(problem.equation, shapes, strides, abilities).run(StrictKit(abilities), operands)
    np.testing.assert_array_equal(got, problem.result(operands) if wanted is None else wanted, strict=True)


@each_framework
@settings(max_examples=400)
@given(problem=problems(), data=st.data())
def test_plans_match_numpy_for_any_layout(abilities, problem, data):
    def laid_out(x):
        order = data.draw(st.permutations(range(x.ndim)))
        stored = x.transpose(order).copy()
        if abilities.reads_strides and x.ndim and data.draw(st.booleans()):
            axis = data.draw(st.integers(0, x.ndim - 1))
            stored = stored.repeat(2, axis)[(*[slice(None)] * axis, slice(None, None, 2))]
        return stored.transpose([order.index(axis) for axis in range(x.ndim)])

    check(problem, abilities, [laid_out(x) for x in problem.operands()])


@each_framework
@settings(max_examples=100)
@given(problem=problems(extents=(2, 3), rare=()))
def test_a_plan_for_unknown_extents_fits_any(abilities, problem):
    def unify(extent, other):
        assert extent == other
        return extent

    unknown = tuple(tuple(1 if extent == 1 else None for extent in shape) for shape in problem.shapes)
    plan = make_plan(problem.equation, unknown, (None,) * len(unknown), abilities).resized(problem.shapes, unify, unify)
    got = plan.run(StrictKit(abilities), problem.operands())
    np.testing.assert_array_equal(got, problem.result(problem.operands()), strict=True)


@settings(max_examples=1500)
@given(
    tokens=st.lists(st.sampled_from([*"aabbB,, .->1", "...", "->", "->..."]), max_size=8),
    data=st.data(),
)
def test_the_parser_accepts_what_numpy_does(tokens, data):
    equation = "".join(tokens)
    terms = equation.partition("->")[0].split(",")
    ranks = [sum(map(str.isalpha, term)) + data.draw(st.sampled_from([0, 0, 0, 1])) for term in terms]
    problem = Problem(equation, [[2] * rank for rank in ranks])
    try:
        wanted = problem.result(problem.operands())
    except ValueError:
        with pytest.raises(ValueError, match=r"lightop\.einsum: "):
            plan_for(problem)
    else:
        check(problem, ABILITIES["torch"], wanted=wanted)


@each_framework
def test_listed_problems(abilities):
    for problem in [*NOTATION, *EMPTY, WIDE_INTERMEDIATES]:
        check(problem, abilities)


@each_framework
def test_published_problems(abilities):
    for problem in published_problems():
        check(problem, abilities)


@settings(max_examples=30)
@given(order=st.permutations(string.ascii_lowercase[:16]))
def test_sixteen_axes_are_reordered_within_a_rank_limit_of_nine(order):
    labels, abilities, steps = tuple(sorted(order)), ABILITIES["paddle"], []
    extents, x = dict.fromkeys(labels, 2), np.arange(2.0**16)
    Draft(0, (labels,), Layout.dense(extents, labels), abilities, steps).copy((tuple(order),))
    got = Plan((), tuple(steps), extents).run(StrictKit(abilities), [x])
    np.testing.assert_array_equal(got, x.reshape([2] * 16).transpose([labels.index(a) for a in order]).ravel())


@each_framework
def test_sixty_four_operands(abilities):
    letters = string.ascii_letters
    problem = with_extents(",".join([*(letters[n : n + 2] for n in range(51)), *"a" * 13]) + "->aZ")
    shear, scale = np.array([[1.0, 1.0], [0.0, 1.0]]), np.array([1.0, 2.0])
    check(problem, abilities, [shear] * 51 + [scale] * 13, np.array([[1.0, 51.0], [0.0, 2.0**13]]))


@pytest.mark.parametrize(
    ("equation", "shapes", "wanted"),
    [
        ("...Q d, ...K d", ((2, 3, 4), (2, 5, 4)), ("abc,adc->adb", 40 + 30)),
        ("ij,jk->ik", ((1, 3), (3, 4)), ("ab,bc->ac", 0)),
        ("bij,bjk->bik", ((1, 2, 3), (2, 3, 4)), None),
        ("ii,ij->ij", ((2, 2), (2, 3)), None),
        ("ij,jk->k", ((2, 3), (3, 4)), None),
        ("ij,ji->", ((2, 3), (3, 2)), None),
        ("ij,jk->ik", ((2, 0), (0, 4)), None),
    ],
)
def test_plain_products(equation, shapes, wanted):
    assert plain_product(equation, shapes) == wanted


def test_the_cheapest_pair_goes_first():
    plan = plan_for(with_extents("ij,jk,k->i", 100))
    assert sum(flops(plan, step) for step in plan.steps) == 2 * (2 * 100 * 100)


@pytest.mark.parametrize(
    ("equation", "strided", "dense"),
    [
        ("ki,jk->ji", 0, 0),
        ("bhid,bhjd->bhij", 0, 0),
        ("bqa,ahc->bqhc", 0, 0),
        ("qkc,ch->hqk", 0, 0),
        ("nchw,cd->ndhw", 0, 0),
        ("qhd,khd->hqk", 0, 2),
        ("acb,ade->dceb", 0, 1),
        ("bqhd,bkhd->bhqk", 2, 2),
        ("bikc,bjkc->bijc", 2, 3),
        ("ij,ji->ij", 0, 1),
    ],
)
def test_copies_are_few(equation, strided, dense):
    plans = (plan_for(with_extents(equation, 16), ABILITIES[name]) for name in ("torch", "paddle"))
    assert [sum(isinstance(step, Copy) for step in plan.steps) for plan in plans] == [strided, dense]


def test_plans_are_cached_by_layout():
    def plan(strides):
        return make_plan("abk,kc->abc", ((3, 4, 5), (5, 60)), (strides, None), ABILITIES["torch"])

    assert plan((20, 5, 1)) is plan((20, 5, 1))
    assert plan((20, 5, 1)).steps != plan((40, 10, 2)).steps


@pytest.mark.parametrize(
    ("equation", "position", "problem"),
    [
        ("ij,j1->i", 4, "'1' is not a letter"),
        ("i\u00e9", 1, "'\u00e9' is not a letter"),
        ("i..j", 1, "'.' is not part of a '...'"),
        ("ij- >i", 2, "'-' is not part of a '->'"),
        ("...i...", 4, "a term has a second '...'"),
        ("i->i->i", 4, "there is a second '->'"),
        ("ij->i,j", 5, "there is only one result"),
        ("ij -> ii", 7, "the result repeats 'i'"),
        ("ij->k", 4, "the result's 'k' is in no operand"),
        ("abcdefghijklmnopq", 16, "a term has more than 16 axes"),
        ("," * 100, 63, "there are more than 64 operands"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_error_points_at_the_character(equation, position, problem):
    with pytest.raises(ValueError, match=re.escape(problem)) as error:
        plan_for(Problem(equation, [[2]]))
    assert str(error.value).splitlines()[1:] == [f"  {equation}", f"  {' ' * position}^"]


def test_a_long_equation_is_refused_unread():
    assert plan_for(Problem("i".ljust(4096), [[2]])).steps
    with pytest.raises(ValueError, match=r"the equation has 4097 characters, and the most is 4096$"):
        plan_for(Problem("?" * 4097, [[2]]))


@pytest.mark.parametrize(
    ("equation", "shapes", "message"),
    [
        ("ij,jk", [[2, 3], [4, 5]], "'j' is 3 at axis 1 of operand 0 and 4 at axis 0 of operand 1"),
        ("i,i,i", [[1], [0], [2]], "'i' is 0 at axis 0 of operand 1 and 2 at axis 0 of operand 2"),
        ("...i,...i", [[2, 3], [5, 4, 3]], "'...' is 2 at axis 0 of operand 0 and 4 at axis 1 of operand 1"),
        ("ii", [[1, 3]], "'i' is 1 at axis 0 of operand 0 and 3 at axis 1 of operand 0, but a diagonal"),
        ("ij,jk", [[2, 3]], "the equation is for 2 operand(s), got 1"),
        ("ij", [[2, 3, 4]], "'ij' names 2 axes, but operand 0 has shape [2, 3, 4]"),
        ("i...j", [[2]], "'i...j' names at least 2 axes, but operand 0 has shape [2]"),
        ("...", [[1] * 17], "operand 0 has 17 axes, and the most is 16"),
        ("...,ab", [[1] * 15, [1, 1]], "the result would have 17 axes"),
        ("abcdefghijkl,abcmnopqrstu,defmnovwxyzA,ghipqrvwxBCD,jklstuyzABCD", None, "intermediate would have 18 axes"),
    ],
)
def test_bad_shapes_are_named(equation, shapes, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        plan_for(Problem(equation, shapes) if shapes else with_extents(equation))


def test_a_result_that_paddle_cannot_hold_is_refused():
    with pytest.raises(ValueError, match="would have 10 axes, and this framework's most is 9"):
        plan_for(with_extents("abcde,fghij"), ABILITIES["paddle"])
