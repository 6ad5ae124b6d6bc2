"""`linear_cross_entropy` on every framework, by each of its schedules."""

import re
from dataclasses import replace

import numpy as np
import pytest

from lightop._ops.cross_entropy import schedules
from tests.ops.cross_entropy.cases import EVERYTHING, LINEAR
from tests.oracle.arrays import Array
from tests.oracle.comparison import assert_same_bits, check, expected

# The float32 logits of LINEAR's case have 99,000 bytes. The second budget has room for some tokens, the third for none.
WHOLE, ROOMY, TIGHT = 2**30, 60_000, 9000
BUDGETS = pytest.mark.parametrize("budget", [WHOLE, ROOMY, TIGHT])


@pytest.fixture(autouse=True)
def taken(monkeypatch):
    """The names of the schedules that ran. A GPU takes chunks as short as the CPU's."""
    names = []
    monkeypatch.setitem(schedules._FEWEST_TOKENS, True, schedules._FEWEST_TOKENS[False])
    for schedule in (schedules.ByTokens, schedules.ByClasses):

        def forward(self, *arguments, stock=schedule.forward):
            names.append(type(self).__name__)
            return stock(self, *arguments)

        monkeypatch.setattr(schedule, "forward", forward)
    return names


@pytest.mark.parametrize(
    ("budget", "reduction", "wanted"),
    [(WHOLE, "mean", []), (ROOMY, "mean", ["ByTokens"]), (ROOMY, "none", ["ByClasses"]), (TIGHT, "sum", ["ByClasses"])],
)
@pytest.mark.parametrize("options", [{}, EVERYTHING], ids=["plain", "everything"])
def test_each_schedule(eager_framework, taken, budget, reduction, wanted, options):
    check(eager_framework, LINEAR.case(max_extra_bytes=budget, reduction=reduction, **options))
    assert taken == wanted


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.unsampled
def test_in_every_mode(framework, reduction):
    check(framework, LINEAR.case(max_extra_bytes=ROOMY, reduction=reduction, without=("bias",) * (reduction == "mean")))


@pytest.mark.parametrize("budget", [ROOMY, TIGHT])
def test_only_some_gradients(eager_framework, budget):
    case = LINEAR.case(max_extra_bytes=budget, reduction="mean")
    for wanted in [(), ("x",), ("weight",), ("bias",), ("x", "bias")]:
        check(eager_framework, replace(case, wanted=wanted))


@pytest.mark.parametrize("reduction", ["sum", "none"])
@pytest.mark.parametrize("layout", ["transposed", "every_other", "misaligned"])
def test_strides(eager_framework, layout, reduction):
    """A Paddle layer's weight is transposed."""
    check(eager_framework, LINEAR.case(max_extra_bytes=ROOMY, reduction=reduction).laid_out(layout))


@pytest.mark.parametrize("shape", [(4, 9), (1, 4, 1), (40, 1, 700), (0, 4, 9), (2, 0, 4, 9)], ids=str)
def test_small_shapes(eager_framework, shape):
    for budget in (WHOLE, 64):
        check(eager_framework, LINEAR.case(shape, max_extra_bytes=budget))


def test_kept_logits_may_take_the_room_of_the_weights_gradient(eager_framework):
    case = LINEAR.case((48, 16, 400), ignore_index=2**20, max_extra_bytes=40_000)
    case = case.with_tensors(targets=Array.of(case.tensors["targets"].values % 400, "int64"))
    sizes = schedules.Sizes(48, 400, 16, 4, 4, False, False)
    kept, early = schedules.ByClasses(None, 40_000, True)._kept_and_early(sizes, True)
    assert kept * 48 * 26 * 4 > 40_000
    assert early > 0
    check(eager_framework, case)


@pytest.mark.parametrize("budget", [WHOLE, ROOMY // 2, TIGHT // 2])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_errors_in_16_bits_are_those_of_the_unfused_loss(eager_framework, dtype, budget):
    """Their logits, and the gradient of those, are rounded too. Each rounding adds about a third of a last place."""
    case = LINEAR.case(dtype=dtype, max_extra_bytes=budget, reduction="sum")
    for name, got in eager_framework.run(case).named().items():
        want, want_dtype = expected(case)[name]
        assert got.dtype == want_dtype
        error = np.linalg.norm(got.values - want.value) / np.linalg.norm(want.value)
        assert error < (2**-8 if dtype == "bfloat16" else 2**-11), name


@BUDGETS
def test_mixed_dtypes_are_taken_in_float32(eager_framework, budget):
    for name in ("x", "weight"):
        check(eager_framework, LINEAR.case(dtypes={name: "bfloat16"}, max_extra_bytes=budget, reduction="mean"))


@BUDGETS
def test_each_tokens_incoming_gradient_counts(eager_framework, budget):
    tensors = {"x": Array.of([[1], [1]]), "weight": Array.of([[0], [0]]), "targets": Array.of([0, 1], "int64")}
    case = replace(LINEAR.case_with(tensors, max_extra_bytes=budget // TIGHT), grads=(Array.of([0, 2]),))
    assert eager_framework.run(case).grads["weight"].values.tolist() == [[1], [-1]]


@BUDGETS
def test_a_batch_that_is_all_ignored(eager_framework, budget):
    case = LINEAR.case(max_extra_bytes=budget, reduction="mean")
    result = eager_framework.run(case.with_tensors(targets=Array.of(np.full((3, 110), -100), "int64")))
    assert np.isnan(result.outputs[0].values)
    check(
        eager_framework,
        case.with_tensors(targets=Array.of(np.full((3, 110), -100), "int64")).with_options(reduction="sum"),
    )
    assert not any(grad.values.any() for grad in result.grads.values())


@BUDGETS
def test_equal_inputs_give_equal_bits(eager_framework, budget):
    case = LINEAR.case(max_extra_bytes=budget, reduction="mean")
    assert_same_bits(eager_framework.run(case), eager_framework.run(case))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_second_backward_gives_the_same(eager_framework, reduction):
    case = LINEAR.case(max_extra_bytes=ROOMY, reduction=reduction)
    tensors = {name: eager_framework.tensor(array, name in case.wanted) for name, array in case.tensors.items()}
    loss, leaves = (
        eager_framework.api.linear_cross_entropy(**tensors, **case.options),
        [tensors[n] for n in case.wanted],
    )
    first, second = (
        [eager_framework.array(g).values for g in eager_framework.grad([loss], leaves, incoming, retain_graph=True)]
        for incoming in 2 * [[eager_framework.tensor(case.grads[0])]]
    )
    for one, other in zip(first, second, strict=True):
        np.testing.assert_array_equal(one, other)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_double_backward_raises(eager_paddle_or_oneflow, reduction):
    framework, case = eager_paddle_or_oneflow, LINEAR.case(max_extra_bytes=ROOMY, reduction=reduction)
    tensors = {name: framework.tensor(array, name == "x") for name, array in case.tensors.items()}
    x, loss = tensors["x"], framework.api.linear_cross_entropy(**tensors, **case.options)

    def gradient_penalty():
        (grad,) = framework.grad([loss], [x], [framework.tensor(case.grads[0])], create_graph=True)
        framework.grad([(grad * grad).sum() + (x * x).sum()], [x], None)

    with pytest.raises(Exception, match=r"double backward is not supported|gradient function .* is not found"):
        gradient_penalty()


@pytest.mark.cpu
@BUDGETS
def test_a_target_that_is_no_class_is_an_error(eager_framework, budget):
    case = LINEAR.case(max_extra_bytes=budget, reduction="mean")
    targets = case.tensors["targets"].values.copy()
    targets[2, 7] = 75
    with pytest.raises(ValueError, match=r"linear_cross_entropy: targets must be from 0 to 74, .* got 75 in row 227"):
        eager_framework.run(case.with_tensors(targets=Array(targets, "int64")))


@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("x", Array(np.ones(())), ValueError, "x must have at least 1 axis"),
        ("x", Array(np.ones((3, 110, 4)), "float64"), TypeError, "x must be float32, float16 or bfloat16, got float64"),
        ("weight", Array(np.ones(4)), ValueError, "weight must have 2 axes"),
        ("weight", Array(np.ones((75, 5))), ValueError, "weight must have shape [75, 4], got [75, 5]"),
        ("targets", Array(np.ones(330), "int64"), ValueError, "targets must have shape [3, 110], got [330]"),
        ("targets", Array(np.ones((3, 110))), TypeError, "targets must be int32 or int64, got float32"),
        ("bias", Array(np.ones(1)), ValueError, "bias must have shape [75], got [1]"),
        ("reduction", "all", ValueError, "reduction must be one of"),
        ("label_smoothing", 1.5, ValueError, "label_smoothing must be between 0 and 1"),
        ("softcap", -0.5, ValueError, "softcap must be finite and not negative"),
        ("z_loss", "some", TypeError, "z_loss must be a number"),
        ("ignore_index", 1.5, TypeError, "ignore_index must be an integer"),
        ("max_extra_bytes", 0, ValueError, "max_extra_bytes must be at least 1"),
    ],
)
def test_bad_arguments(eager_framework, name, value, error, message):
    for budget in (WHOLE, ROOMY):
        case = LINEAR.case(max_extra_bytes=budget, reduction="mean")
        case = case.with_tensors(**{name: value}) if isinstance(value, Array) else case.with_options(**{name: value})
        with pytest.raises(error, match=re.escape(f"lightop.linear_cross_entropy: {message}")):
            eager_framework.run(case)
