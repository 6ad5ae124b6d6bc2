"""einsum in Paddle's programs, where extents may be unknown."""

import numpy as np
import paddle
import pytest
from paddle.jit.sot.utils import InnerError
from paddle.static import InputSpec

from lightop.paddle import einsum
from tests.ops.einsum.problems import Problem, with_extents

pytestmark = pytest.mark.usefixtures("seeded_paddle_on_cpu")


def tensors_of(problem):
    return [paddle.to_tensor(np.float32(values), stop_gradient=False) for values in problem.operands()]


def traced(equation, shapes=None, full_graph=True):
    def function(a, b):
        return einsum(equation, a, b)

    return paddle.jit.to_static(function, shapes and [InputSpec(shape) for shape in shapes], full_graph=full_graph)


def check(function, problem):
    operands = tensors_of(problem)
    y = function(*operands)
    gradients = paddle.grad([y], operands, [paddle.to_tensor(np.float32(problem.incoming()))])
    for got, wanted in zip([y, *gradients], [problem.result(problem.operands()), *problem.gradients()], strict=True):
        np.testing.assert_array_equal(got.numpy(), np.float32(wanted), strict=True)


@pytest.mark.parametrize("equation", ["bikc,bjkc->bijc", "bikc,kcj->jbi", "ibi,jkc->cb", "bikc,ikj->bcj", "ij,bi->jbi"])
@pytest.mark.parametrize("unknown", ["b", "bijkc"])
def test_unknown_extents(equation, unknown):
    sizes = {"i": 3, "j": 4, "k": 5}
    program = traced(equation, with_extents(equation, **sizes | dict.fromkeys(unknown)).shapes)
    for extent in (6, 1):
        check(program, with_extents(equation, **sizes | {label: extent + n for n, label in enumerate(unknown)}))


@pytest.mark.parametrize("equation", ["bik,bjk->jbi", "bik,bik->kbi"])
def test_an_unknown_batch_broadcasts(equation):
    program = traced(equation, [[None, 3, 4]] * 2)
    for one, other in [(1, 5), (5, 1), (5, 5)]:
        check(program, Problem(equation, [[one, 3, 4], [other, 3, 4]]))


def test_unknown_extents_that_clash_are_refused_when_the_program_runs():
    program = traced("abi,abj->ij", [[None, None, 4], [None, None, 5]])
    with pytest.raises(ValueError, match="must be true"):
        program(paddle.ones([2, 3, 4]), paddle.ones([3, 2, 5]))


def test_copies_too_large_for_paddles_own_transpose():
    problem = with_extents("bikc,bjkc->bijc", i=32, j=33, k=34, c=35, b=4)
    operands, incoming = tensors_of(problem), paddle.to_tensor(np.float32(problem.incoming()))
    results = einsum(problem.equation, *operands), paddle.einsum(problem.equation, *operands)
    for got, wanted in zip(*([y, *paddle.grad([y], operands, [incoming])] for y in results), strict=True):
        np.testing.assert_array_equal(got.numpy(), wanted.numpy(), strict=True)


def test_a_small_copy_is_dense_and_can_be_updated_in_place():
    x = paddle.randn([2, 1, 3, 4])
    x.stop_gradient = False
    y = einsum("abcd->dbac", x).scale_(2)
    assert y.is_contiguous()
    np.testing.assert_array_equal(y.numpy(), 2 * x.numpy().transpose(3, 1, 0, 2))
    np.testing.assert_array_equal(paddle.grad([y], [x], [y.detach()])[0].numpy(), 4 * x.numpy())


def test_a_plan_without_copies_has_a_double_backward():
    x, weight = tensors_of(with_extents("bqa,ahc->bqhc"))
    (gradient,) = paddle.grad([einsum("bqa,ahc->bqhc", x, weight)], [x], create_graph=True)
    np.testing.assert_array_equal(paddle.grad([gradient], [weight])[0].numpy(), np.full(weight.shape, 4))


def test_the_bytecode_translator():
    program = traced("bikc,bjkc->bijc", full_graph=False)
    for batch in (2, 3, 4):
        check(program, with_extents("bikc,bjkc->bijc", b=batch, i=3, j=4))
    check(program, Problem("bikc,bjkc->bijc", [[1, 3, 2, 2], [4, 4, 2, 2]]))
    # Whether the translator wraps the error depends on what the process has translated before.
    with pytest.raises((InnerError, ValueError), match="the result's 'k' is in no operand"):
        traced("ij,ij->k", full_graph=False)(paddle.ones([2, 2]), paddle.ones([2, 2]))


def test_a_saved_program(tmp_path):
    paddle.jit.save(traced("bikc,bjkc->bijc", [[None, None, 2, 2]] * 2), str(tmp_path / "model"))
    problem = with_extents("bikc,bjkc->bijc", b=5, i=3, j=4)
    y = paddle.jit.load(str(tmp_path / "model"))(*tensors_of(problem))
    np.testing.assert_array_equal(y.numpy(), problem.result(problem.operands()))
