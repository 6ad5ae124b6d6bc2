"""Einsum problems and their answers by NumPy. Values are small integers, so every result must be exact."""

import json
import string
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import strategies as st

from tests import SHARED
from tests.oracle.arrays import Array

PUBLISHED = SHARED / "cases" / "einsum.json"


class Problem(NamedTuple):
    equation: str
    shapes: list

    def __str__(self):
        return self.equation

    def operands(self):
        rng = np.random.default_rng(0)
        return [np.array(rng.choice([-2.0, -1.0, 1.0, 2.0, 3.0], shape)) for shape in self.shapes]

    def incoming(self):
        return np.array(np.random.default_rng(1).choice([-1.0, 1.0, 2.0], self.result(self.operands()).shape))

    def result(self, operands):
        inputs, arrow, output = self.equation.partition("->")
        if not arrow or "..." in output:
            return _numpy_einsum(self.equation, operands)
        kept = _numpy_einsum(f"{inputs}->...{output}", operands)  # NumPy will not sum an ellipsis
        return np.asarray(kept.sum(tuple(range(kept.ndim - len(output.replace(" ", ""))))))

    def gradients(self):
        """The result is linear in each operand, so an element's gradient is what it alone gives when it is 1.

        Axis z, which sorts last in an implicit output, runs over those elements. No problem may use it.
        """
        inputs, arrow, output = self.equation.partition("->")
        operands, incoming, gradients = self.operands(), self.incoming(), []
        for n, x in enumerate(operands):
            terms = [term + "z" * (index == n) for index, term in enumerate(inputs.split(","))]
            units = np.eye(x.size).reshape(*x.shape, x.size)
            probe = Problem(",".join(terms) + (arrow and f"->{output}z"), None)
            results = probe.result([*operands[:n], units, *operands[n + 1 :]])
            gradients.append(np.tensordot(incoming, results, incoming.ndim).reshape(x.shape))
        return gradients


def _numpy_einsum(equation, operands):
    in_pairs = ("greedy", 1 << 30)  # NumPy's one loop over all the axes is too slow for many operands
    return np.asarray(np.einsum(equation, *operands, optimize=len(operands) > 4 and in_pairs))


def published_problems():
    if not PUBLISHED.exists():
        pytest.skip("the published equations are in ../shared/cases/einsum.json, which this checkout lacks")
    cases = json.loads(PUBLISHED.read_text())["cases"]
    assert cases
    return [Problem(case["equation"], case["shapes"]) for case in cases]


def with_extents(equation, default=2, **extents):
    terms = equation.partition("->")[0].split(",")
    return Problem(equation, [[extents.get(letter, default) for letter in term] for term in terms])


NOTATION = [
    Problem(" b A , A a ", [[2, 3], [3, 4]]),
    Problem("...ij,jk->ik", [[2, 3, 4, 5], [5, 2]]),
    Problem("i...j,...j->j...i", [[2, 3, 1, 4], [5, 4]]),
    Problem("bij,bjk->bik", [[1, 2, 3], [4, 3, 5]]),
    Problem("ij,jk->ik", [[2, 1], [3, 4]]),
    Problem("ij,jk", [[1, 1], [1, 1]]),
    Problem(",i,->i", [[], [3], []]),
    Problem("", [[]]),
    with_extents("ij->ij", j=3),
    with_extents("ii", 3),
    with_extents("iji,j->ji", i=3),
    with_extents("iijij,jk->ki", i=3, k=4),
    with_extents("abcd->db", b=3, d=4),
    with_extents("ij,ji->ij", j=3),
    with_extents("nchw,cd->ndhw", c=3, h=4, w=5),
    with_extents("cd,nwc->ndw", c=3, w=7),
    with_extents("bikc,bjkc->bijc", i=3, j=4, k=5),
    with_extents("ab,bc,cd,de,ef->fa", a=3, c=5, e=4),
    with_extents("bi,bj,bk,ijk->b", i=3, j=4),
    with_extents("abcfefghi,abcd->abcdefghi"),  # OneFlow's own fails on this
    with_extents("abcdefg,gfedcba->acegbdf"),
    with_extents("abcdwx,wxef->fbdace"),
    with_extents("abcdvwxy,yxwvdcba->"),
]
EMPTY = [
    with_extents("ij,jk->ik", j=0),
    with_extents("ij,jk->ki", k=0),
    with_extents("bij,bjk->bik", b=0),
    with_extents("ij->", j=0),
    Problem("ij,ij,->ji", [[2, 0], [2, 1], []]),
]
# Five operands of 8 axes, of which each pair shares two: every first product has 12 axes.
WIDE_INTERMEDIATES = with_extents("acegbdfh,iakmbjln,ocirdpjq,sekoftlp,gmrshnqt->")


@st.composite
def problems(draw, letters="abcdeAZ", most_operands=4, most_axes=5, extents=(1, 2, 2, 3, 3, 4), rare=(0,)):
    choices = st.sampled_from(extents + rare * (draw(st.integers(0, 9)) == 9))
    sizes, hidden = {letter: draw(choices) for letter in letters}, draw(st.lists(choices, max_size=2))
    terms, shapes = [], []
    for _ in range(draw(st.integers(1, most_operands))):
        term = draw(st.lists(st.sampled_from(letters), max_size=most_axes, unique=draw(st.integers(0, 3)) < 3))
        broadcast = draw(st.sets(st.sampled_from(letters), max_size=1))
        shape = [1 if letter in broadcast else sizes[letter] for letter in term]
        if draw(st.integers(0, 3)) == 3:
            at, own = draw(st.integers(0, len(term))), hidden[draw(st.integers(0, len(hidden))) :]
            term[at:at], shape[at:at] = ["..."], [draw(st.sampled_from([extent, 1])) for extent in own]
        terms.append(draw(st.sampled_from(["", " "])).join(term))
        shapes.append(shape)
    equation = ",".join(terms)
    if draw(st.integers(0, 4)) < 4:
        tokens = draw(st.permutations([*sorted(set(equation) & set(string.ascii_letters)), "..."]))
        equation += "->" + "".join(tokens[: draw(st.integers(0, len(tokens)))])
    return Problem(equation, shapes)


def flat_if_wide(x):
    """Above 7 axes, OneFlow fails at what the tests do to operands and results: to fill, multiply or shard them."""
    return x.flatten() if len(x.shape) > 7 else x


def restored(x, shape):
    return x if len(x.shape) == len(shape) else x.reshape(shape)


def check(driver, problem):
    """Forward and backward."""
    arrays = {f"x{n}": Array(flat_if_wide(values)) for n, values in enumerate(problem.operands())}
    wanted = problem.result(problem.operands())
    shape = wanted.shape

    def call(**tensors):
        y = driver.api.einsum(problem.equation, *map(restored, tensors.values(), problem.shapes))
        assert tuple(y.shape) == shape
        return flat_if_wide(y)

    result = driver.prepare(call, arrays, [Array(flat_if_wide(problem.incoming()))], list(arrays))()
    got = [*result.outputs, *result.grads.values()]
    for own, values in zip(got, map(flat_if_wide, [wanted, *problem.gradients()]), strict=True):
        assert own.dtype == "float32"
        np.testing.assert_array_equal(own.values, values, f"{problem} of {problem.shapes}", strict=True)
