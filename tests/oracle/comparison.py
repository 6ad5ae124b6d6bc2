"""The oracle's answers for a case, and the comparison of a result with them."""

import functools
from dataclasses import dataclass, field

import numpy as np

from tests.oracle import philox
from tests.oracle.arrays import FLOATS, Array, last_place
from tests.oracle.autodiff import ARITHMETIC_ERROR, gradients


@dataclass
class Result:
    outputs: list[Array]
    grads: dict[str, Array]
    updated: dict[str, Array] = field(default_factory=dict)

    def named(self):
        outputs = {f"output {index}": array for index, array in enumerate(self.outputs)}
        return outputs | {f"grad {name}": array for name, array in self.grads.items()} | self.updated


def expected(case, mask=None, device="cpu"):
    """The oracle's (value with its bound, dtype), named as in Result.named. `mask` replaces that of the seed."""
    reference = case.spec.gpu_reference if device != "cpu" else None
    if mask:
        return _solve(case, reference, mask)
    if reference not in case.answers:
        seeded = functools.partial(philox.kept, p=case.options.get("p"), seed=case.options.get("seed"))
        case.answers[reference] = _solve(case, reference, seeded)
    return dict(case.answers[reference])


def _solve(case, reference, mask):
    variables, outputs = case.evaluate(mask, reference)
    wanted = [variables[name] for name in case.wanted]
    with np.errstate(all="ignore"):
        grads = gradients([output for output, _ in outputs], [g and g.values for g in case.grads], wanted)
        updates = case.spec.updates(**variables, **case.options) if case.updated else {}
    answers = {f"output {index}": (output.data, dtype) for index, (output, dtype) in enumerate(outputs)}
    answers |= {f"grad {name}": (g, variables[name].dtype) for name, g in zip(case.wanted, grads, strict=True)}
    return answers | {name: (updates[name].data, variables[name].dtype) for name in case.updated}


def assert_matches(result, answers, context=""):
    assert result.named().keys() == answers.keys(), context
    for name, got in result.named().items():
        want, dtype = answers[name]
        assert (got.dtype, got.shape) == (dtype, want.value.shape), f"{name} of {context}"
        with np.errstate(invalid="ignore"):
            arithmetic = ARITHMETIC_ERROR * want.size
            rounding = last_place(np.abs(want.value) + arithmetic, dtype) / 2 if dtype in FLOATS else 0
            tolerance = arithmetic + rounding
            close = (np.abs(got.values - want.value) <= tolerance) | (got.values == want.value)
            # From half a place past float16's largest number, the rounded result is an infinity of the same sign.
            overflows = (dtype == "float16") & (np.abs(want.value) + arithmetic >= 65520)
            close |= overflows & (got.values == np.copysign(np.inf, want.value))
        wrong = ~np.where(np.isfinite(want.value), close, ~np.isfinite(got.values))
        if wrong.any():
            at = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
            raise AssertionError(
                f"{name} of {context}: {wrong.sum()} of {wrong.size} values are wrong. At {at} it is "
                f"{got.values[at]!r}, not {want.value[at]!r} within {tolerance[at]:.2e}"
            )


def check(driver, case, mask=None, **settings):
    """Runs the case and compares all its outputs and gradients with the oracle. `settings` are the C driver's."""
    case = case.declared if driver.framework == "c" else case
    result, answers = driver.run(case, **settings), expected(case, mask, driver.device)
    tensors = {name: (array.shape, array.dtype, array.layout) for name, array in case.tensors.items()}
    context = f"{case.spec} with {tensors} and {case.options}"
    assert_matches(result, answers, context)
    for name, got in result.named().items() if case.spec.exact_specials else ():
        special = ~np.isfinite(answers[name][0].value)
        np.testing.assert_array_equal(got.values[special], answers[name][0].value[special], f"{name} of {context}")
    return result


def assert_same_bits(first, second):
    """But for the sign of zero, which reading gradients out of a graph loses."""
    assert first.named().keys() == second.named().keys()
    for name, array in first.named().items():
        assert array.dtype == second.named()[name].dtype, name
        assert (array.values + 0).tobytes() == (second.named()[name].values + 0).tobytes(), name
