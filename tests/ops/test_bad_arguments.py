"""A wrong shape or value is a ValueError and a wrong dtype a TypeError, naming the op and the argument."""

import contextlib
import re
from dataclasses import replace

import numpy as np
import pytest

from tests.ops import SPECS
from tests.oracle.arrays import Array
from tests.oracle.comparison import check

each_op = pytest.mark.parametrize("spec", SPECS.values(), ids=str)

NAN, INF = float("nan"), float("inf")
BAD_OPTIONS = {
    "p": (-0.1, 1.5, NAN),
    "eps": (-1e-5, NAN, INF),
    "dim": (3, -4, 2**40),
    "scale": (INF, NAN),
    "num_groups": (4, 0, -2, 12),
    "alpha": (0, INF, NAN),
    "momentum": (-0.1, 1.5, NAN),
}
NAMED_OPTIONS = ("approximate", "data_format", "act")


@contextlib.contextmanager
def refused(driver, error, spec, message):
    # torch.compile reports any failure of tracing as its own RuntimeError, quoting ours.
    quoted = driver.traced and driver.framework == "torch"
    with pytest.raises((error, RuntimeError) if quoted else error, match=rf"lightop\.{spec}(_eval)?: {message}"):
        yield


def forward_only(spec):
    return replace(spec.case(), wanted=(), grads=())


@each_op
def test_wrong_dtypes(driver, spec):
    case = forward_only(spec)
    for name, array in list(case.tensors.items())[-1 if driver.traced else 0 :]:
        allowed = "bool" if array.dtype == "bool" else "float32, float16 or bfloat16"
        for dtype in ["float64"] if driver.traced else ["float64", "int32"]:
            with refused(driver, TypeError, spec, f"{name} must be {allowed}, got {dtype}"):
                driver.run(case.with_tensors(**{name: Array(np.ones(array.shape), dtype)}))
    check(driver, spec.case())


@pytest.mark.parametrize(
    "spec", [s for s in SPECS.values() if len(s.case().tensors) > 1 + len(s.broadcasting)], ids=str
)
def test_wrong_shapes(driver, spec):
    case = forward_only(spec)
    exact = [(name, array) for name, array in case.tensors.items() if name not in (case.main, *spec.broadcasting)]
    for name, array in exact[-1 if driver.traced else 0 :]:
        *rows, width = array.shape
        # None of these may broadcast, and an empty tensor is not an absent one.
        shapes = [
            (*rows, width + 1),
            (*rows, 0),
            (*rows, 1),
            (1, *rows, width),
            *([(1, *rows[1:], width)] if rows else []),
        ]
        for shape in shapes[: 2 if driver.traced else None]:
            message = re.escape(f"{name} must have shape {list(array.shape)}, got {list(shape)}")
            with refused(driver, ValueError, spec, message):
                driver.run(case.with_tensors(**{name: Array(np.ones(shape))}))


@pytest.mark.parametrize("spec", [spec for spec in SPECS.values() if spec.broadcasting], ids=str)
def test_shapes_that_do_not_broadcast(driver, spec):
    case = forward_only(spec)
    *rows, width = whole = case.tensors["x"].shape
    for name in spec.broadcasting:
        for shape in [(2, width), (width + 1,), (0,), (1, *rows, width)][: 1 if driver.traced else None]:
            with refused(
                driver, ValueError, spec, re.escape(f"{name} must broadcast to {list(whole)}, got {list(shape)}")
            ):
                driver.run(case.with_tensors(**{name: Array(np.ones(shape), case.tensors[name].dtype)}))


@pytest.mark.parametrize("spec", [spec for spec in SPECS.values() if () not in spec.shapes], ids=str)
def test_a_scalar_is_refused(eager, spec):
    with refused(eager, ValueError, spec, r"x must have (shape \[.*\], got \[\]|at least 1 axis.*, got 0)"):
        eager.run(forward_only(spec).with_tensors(x=Array(np.array(1.0))))


@each_op
def test_wrong_options(driver, spec):
    case = forward_only(spec)
    known = spec.option_names
    for name in sorted(known & BAD_OPTIONS.keys()):
        for value in BAD_OPTIONS[name][: 1 if driver.traced else None]:
            with refused(driver, ValueError, spec, f"{name} must .*, got {value}"):
                driver.run(case.with_options(**{name: value}))
    if "p" in known:
        with refused(driver, ValueError, spec, "p must be between 0 and 1, got 2"):
            driver.run(case.with_options(p=2.0, training=False))
    if "out_dtype" in known:
        with refused(driver, TypeError, spec, "out_dtype must be float32, float16 or bfloat16, got int32"):
            driver.run(case.with_options(out_dtype="int32"))


@each_op
def test_wrong_python_types(eager_framework, spec):
    case, op = spec.case(), getattr(eager_framework.api, spec.name)
    arguments = {name: eager_framework.tensor(array) for name, array in case.tensors.items()} | case.options
    wrong = [(name, [1.0]) for name in case.tensors] + [(case.main, None), (case.main, np.ones(3))]
    wrong_options = [(name, "a word") for name in (*BAD_OPTIONS, "seed")]
    wrong_options += [(name, 1.5) for name in (*NAMED_OPTIONS, "out_dtype", "dim", "num_groups")]
    wrong += [(name, value) for name, value in wrong_options if name in spec.option_names]
    for name, value in wrong:
        with refused(
            eager_framework,
            TypeError,
            spec,
            f"{name} must be .*, got {value if value is None else type(value).__name__}",
        ):
            op(**arguments | {name: value})


@pytest.mark.parametrize(
    ("spec", "name"), [(s, n) for s in SPECS.values() for n in NAMED_OPTIONS if n in s.option_names], ids=str
)
def test_unknown_names(eager_framework, spec, name):
    with refused(eager_framework, ValueError, spec, f"{name} must be one of .*, got 'other'"):
        eager_framework.run(forward_only(spec).with_options(**{name: "other"}))


UNUSUAL_NUMBERS = {
    **{"eps": 1, "scale": 2, "alpha": 2, "momentum": 1, "p": np.float32(0.5)},
    **{"seed": np.int64(3), "dim": np.int32(1), "num_groups": np.int64(3)},
}


@pytest.mark.parametrize(
    "spec", [spec for spec in SPECS.values() if spec.option_names & UNUSUAL_NUMBERS.keys()], ids=str
)
def test_numbers_of_other_types_are_accepted(eager_framework, spec):
    options = {name: value for name, value in UNUSUAL_NUMBERS.items() if name in spec.option_names}
    plain = {name: int(value) if isinstance(value, np.integer) else float(value) for name, value in options.items()}
    got, want = (eager_framework.run(spec.case().with_options(**o)).outputs[0] for o in (options, plain))
    np.testing.assert_array_equal(got.values, want.values)


def test_a_seed_over_64_bits_is_refused(eager_framework):
    spec = SPECS["ln_dropout"]
    with refused(eager_framework, ValueError, spec, "seed must fit in 64 bits"):
        eager_framework.run(spec.case().with_options(seed=2**64))
