"""Runs a loss's case on any driver, and compares it with the oracle."""

import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import strategies as st

from tests.ops.lattice.cases import REDUCTIONS, each_form, random_case
from tests.oracle.arrays import FLOATS, LAYOUTS
from tests.oracle.comparison import assert_matches, expected


def _returned(case):
    return int(case.options["reduction"] != "none")


def run(driver, case, **settings):
    if driver.framework == "c":
        return driver.run(case, **settings)
    return driver.run(replace(case, grads=(case.grads[_returned(case)],)))


def check(driver, case, answers=None, **settings):
    """Compares with the oracle, down to which values are NaN and which infinite. Returns the loss and the gradient."""
    result, answers = run(driver, case, **settings), dict(answers or expected(case))
    if driver.framework != "c":
        answers["output 0"] = (answers["output 0"], answers.pop("output 1"))[_returned(case)]
    tensors = {name: (array.shape, array.dtype, array.layout) for name, array in case.tensors.items()}
    context = f"{case.spec} with {tensors} and {case.options}"
    assert_matches(result, answers, context)
    for name, got in result.named().items():
        special = ~np.isfinite(answers[name][0].value)
        np.testing.assert_array_equal(got.values[special], answers[name][0].value[special], f"{name} of {context}")
    loss = result.outputs[_returned(case) if driver.framework == "c" else 0]
    return loss.values, result.grads["logits"].values if case.wanted else None


def check_invalid(driver, case, name, samples):
    """Eager calls on the CPU name the first of the invalid samples. Others give NaN for those alone."""
    if driver.mode == "eager" and driver.device == "cpu":
        with pytest.raises(ValueError, match=rf"lightop\.{case.spec}: {name} must .* for sample {samples[0]}\b"):
            run(driver, case)
    else:
        assert np.flatnonzero(np.isnan(check(driver, case)[0])).tolist() == samples


def assert_refused(driver, case, error, message):
    """The C ABI names the form of the op, and the frameworks their function."""
    with pytest.raises(error, match=rf"lightop\.{case.spec}\w*: {re.escape(message)}"):
        run(driver, case)


def first_row(case, sample, frame):
    return (sample, frame, 0)[: len(case.tensors["logits"].shape) - 1]


_SOLVED = {}


def solved(spec, batch):
    """A case with its answers, which the drivers share."""
    if (spec.name, batch) not in _SOLVED:
        case = random_case(spec, batch)
        _SOLVED[spec.name, batch] = case, expected(case)
    return _SOLVED[spec.name, batch]


def drawn_case(data, spec, batch, **options):
    """Draws what the two losses have in common."""
    case = random_case(
        spec,
        batch,
        dtype=data.draw(st.sampled_from(FLOATS), label="dtype"),
        integers=data.draw(st.sampled_from(["int32", "int64"]), label="integers"),
        blank=data.draw(st.integers(-batch.classes, batch.classes - 1), label="blank"),
        reduction=data.draw(st.sampled_from(REDUCTIONS), label="reduction"),
        spread=data.draw(st.sampled_from([0, 1, 10]), label="spread"),
        **options,
    )
    forms = each_form(case)
    case = forms[data.draw(st.integers(0, len(forms) - 1), label="form")]
    layouts = st.sampled_from(LAYOUTS)
    return case.with_tensors(**{name: a.laid_out(data.draw(layouts, label=name)) for name, a in case.tensors.items()})
