"""A wrong shape or value is a ValueError and a wrong dtype a TypeError, naming the op and the argument."""

import contextlib
import math
import re
from dataclasses import replace

import numpy as np
import pytest

from lightop._ops import OPS
from tests.ops import SPECS
from tests.oracle.arrays import Array
from tests.oracle.comparison import assert_same_bits, check

each_op = pytest.mark.parametrize("spec", SPECS.values(), ids=str)


@contextlib.contextmanager
def refused(driver, error, spec, message):
    # torch.compile reports any failure of tracing as its own RuntimeError, quoting ours.
    quoted = driver.traced and driver.framework == "torch"
    names = "|".join([spec.function_name, *spec.op_names])
    with pytest.raises((error, RuntimeError) if quoted else error, match=rf"lightop\.({names}): {message}"):
        yield


def forward_only(spec):
    return replace(spec.case(), wanted=(), grads=())


@each_op
def test_wrong_dtypes(driver, spec):
    case = forward_only(spec)
    declared = {tensor.name: tensor.dtypes for tensor in OPS[spec.lower(case.declared)[0]].inputs}
    for name, array in list(case.tensors.items())[-1 if driver.traced else 0 :]:
        allowed = " or ".join(", ".join(declared[name]).rsplit(", ", 1))
        wrong = [dtype for dtype in ("float64", "int32", "uint8") if dtype not in declared[name]]
        for dtype in wrong[: 1 if driver.traced else 2]:
            with refused(driver, TypeError, spec, f"{name} must be {allowed}, got {dtype}"):
                driver.run(case.with_tensors(**{name: Array(np.ones(array.shape), dtype)}))
    check(driver, spec.case())


@pytest.mark.parametrize(
    "spec", [s for s in SPECS.values() if len(s.case().tensors) > 1 + len(s.broadcasting)], ids=str
)
def test_wrong_shapes(driver, spec):
    case = forward_only(spec)
    exact = [
        (name, array)
        for name, array in case.tensors.items()
        if name not in (case.main, *spec.broadcasting, *spec.own_extents)
    ]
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
                driver.run(case.with_tensors(**{name: Array(np.ones(shape), array.dtype)}))


@pytest.mark.parametrize("spec", [spec for spec in SPECS.values() if spec.broadcasting], ids=str)
def test_shapes_that_do_not_broadcast(driver, spec):
    case = forward_only(spec)
    *rows, width = whole = spec.broadcast_shape(spec.shapes[0])
    for name in spec.broadcasting:
        for shape in [(2, width), (width + 1,), (0,), (1, *rows, width)][: 1 if driver.traced else None]:
            with refused(
                driver, ValueError, spec, re.escape(f"{name} must broadcast to {list(whole)}, got {list(shape)}")
            ):
                driver.run(case.with_tensors(**{name: Array(np.ones(shape), case.tensors[name].dtype)}))


@pytest.mark.parametrize("spec", [spec for spec in SPECS.values() if () not in spec.shapes], ids=str)
def test_a_scalar_is_refused(eager, spec):
    case = forward_only(spec)
    with refused(eager, ValueError, spec, rf"{case.main} must have (shape \[.*\], got \[\]|.* ax[ei]s.*, got 0)"):
        eager.run(case.with_tensors(**dict.fromkeys({case.main, "residual"} & set(case.tensors), Array(np.array(1.0)))))


@each_op
def test_wrong_options(driver, spec):
    case = forward_only(spec)
    known = spec.option_names
    for name, values in spec.bad_options.items():
        for value in values[: 1 if driver.traced else None]:
            with refused(driver, ValueError, spec, f"{name} must .*, got {value}"):
                driver.run(case.with_options(**{name: value}))
    if spec.mask_probe:
        with refused(driver, ValueError, spec, "p must be between 0 and 1, got 2"):
            driver.run(case.with_options(p=2.0, training=False))
    if "out_dtype" in known:
        with refused(driver, TypeError, spec, "out_dtype must be float32, float16 or bfloat16, got int32"):
            driver.run(case.with_options(out_dtype="int32"))


def options_of_type(spec, kind):
    """Each option that the spec gives a value of that type, with the first set of options that does."""
    found = {}
    for options in (spec.options, *spec.variants, *spec.forms):
        found = {name: options for name, value in options.items() if type(value) is kind} | found
    return found


@each_op
def test_wrong_python_types(eager_framework, spec):
    case, op = spec.case(), getattr(eager_framework.api, spec.function_name)
    arguments = {name: eager_framework.tensor(array) for name, array in case.tensors.items()} | case.options
    # A list may stand for a tensor of integers.
    wrong = [(name, "a word" if "int" in array.dtype else [1.0], {}) for name, array in case.tensors.items()]
    wrong += [(case.main, None, {}), (case.main, np.ones(3), {})]
    for kind, value in [(float, "a word"), (int, "a word"), (int, 1.5), (str, 1.5)]:
        wrong += [(name, value, others) for name, others in options_of_type(spec, kind).items()]
    for name, value, others in wrong:
        message = f"{name} must be .*, got {value if value is None else type(value).__name__}"
        with refused(eager_framework, TypeError, spec, message):
            op(**arguments | others | {name: value})


@pytest.mark.parametrize(
    ("spec", "name"),
    [(spec, name) for spec in SPECS.values() for name in options_of_type(spec, str) if not name.endswith("dtype")],
    ids=str,
)
def test_unknown_names(eager_framework, spec, name):
    with refused(eager_framework, ValueError, spec, f"{name} must be one of .*, got 'other'"):
        eager_framework.run(forward_only(spec).with_options(**{name: "other"}))


@pytest.mark.parametrize(
    "spec", [spec for spec in SPECS.values() if options_of_type(spec, float) | options_of_type(spec, int)], ids=str
)
def test_numbers_of_other_types_are_accepted(eager_framework, spec):
    for kind, other_kinds in [(float, (np.float32, math.ceil)), (int, (np.int32, np.int64))]:
        for name, options in options_of_type(spec, kind).items():
            case = forward_only(spec).with_options(**options)
            for number in (other_kind(options[name]) for other_kind in other_kinds):
                got, want = (eager_framework.run(case.with_options(**{name: n})) for n in (number, kind(number)))
                assert_same_bits(got, want)


def test_a_seed_over_64_bits_is_refused(eager_framework):
    spec = SPECS["ln_dropout"]
    with refused(eager_framework, ValueError, spec, "seed must fit in 64 bits"):
        eager_framework.run(spec.case().with_options(seed=2**64))
