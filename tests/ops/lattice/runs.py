"""Runs a loss's case on any driver, and compares it with the oracle."""

import re

import numpy as np
import pytest

from tests.oracle import comparison


def check(driver, case, **settings):
    """Returns the loss and the gradient."""
    result = comparison.check(driver, case, **settings)
    loss = result.outputs[0 if case.options["reduction"] == "none" else -1]
    return loss.values, result.grads["logits"].values if case.wanted else None


def check_invalid(driver, case, name, samples):
    """Eager calls on the CPU name the first of the invalid samples. Others give NaN for those alone."""
    if driver.mode == "eager" and driver.device == "cpu":
        with pytest.raises(ValueError, match=rf"lightop\.{case.spec}: {name} must .* for sample {samples[0]}\b"):
            driver.run(case)
    else:
        assert np.flatnonzero(np.isnan(check(driver, case)[0])).tolist() == samples


def assert_refused(driver, case, error, message):
    """The C ABI names the form of the op, and the frameworks their function."""
    with pytest.raises(error, match=rf"lightop\.{case.spec}\w*: {re.escape(message)}"):
        driver.run(case)


def first_row(case, sample, frame):
    return (sample, frame, 0)[: len(case.tensors["logits"].shape) - 1]
