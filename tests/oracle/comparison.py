"""An op's test spec, one call of it, and the comparison of a result with the oracle."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from tests.oracle import philox
from tests.oracle.arrays import FLOATS, Array, last_place, random_array
from tests.oracle.autodiff import ARITHMETIC_ERROR, Variable, gradients


@dataclass(frozen=True)
class Spec:
    """All that the generic checks need to know about an op."""

    name: str
    # (mask, **tensors as Variables, **options) -> [(Variable, dtype), ...]. mask(shape) says what is kept.
    reference: Callable
    # (shape, options) -> {argument: its shape}
    tensor_shapes: Callable
    optional: tuple[str, ...]
    options: dict
    variants: tuple[dict, ...]  # other values of the options, each worth a case
    shapes: tuple[tuple[int, ...], ...]  # the first is small and ordinary
    empty_shapes: tuple[tuple[int, ...], ...]
    large_shapes: dict[str, tuple[tuple[int, ...], ...]]  # by device: enough to reach every path of its kernels
    shape_strategy: object
    # For random ops: () -> (tensors, a function from the outputs for those tensors to the mask)
    mask_probe: Callable | None = None
    # Options that lead to different kernels. Each is tried at every shape.
    forms: tuple[dict, ...] = ({},)
    # (shape, options) -> the options that must suit the shape
    fit_options: Callable = lambda shape, options: {}
    # Tensors that get no gradient, each with a function from normal values to its own.
    constants: dict[str, Callable] = field(default_factory=dict)
    broadcasting: tuple[str, ...] = ()
    # Tensors that training changes, and (**tensors as Variables, **options) -> their new values by name
    updated: tuple[str, ...] = ()
    updates: Callable | None = None
    # (case) -> the declared op and its attributes, as a C program would work them out, and any Arrays that it packs
    lower: Callable = lambda case: (case.spec.name, case.options)

    def __str__(self):
        return self.name

    @property
    def option_names(self):
        return {name for options in (self.options, *self.variants) for name in options}

    def case(self, shape=None, dtype="float32", dtypes=None, without=(), **options):
        """A random call. `dtypes` overrides `dtype` for some of the tensors."""
        shape = self.shapes[0] if shape is None else shape
        rng = np.random.default_rng(zlib.crc32(repr((self.name, shape)).encode()))
        options |= self.fit_options(shape, self.options | options)
        tensors = {
            name: random_array(rng, tensor_shape, (dtypes or {}).get(name, dtype), mean=0.5)
            for name, tensor_shape in self.tensor_shapes(shape, self.options | options).items()
            if name not in without
        }
        tensors |= {name: make(tensors[name]) for name, make in self.constants.items() if name in tensors}
        return self.case_with(tensors, **options)

    def case_with(self, tensors, **options):
        case = Case(
            self, tensors, self.options | options, (), tuple(name for name in tensors if name not in self.constants)
        )
        rng = np.random.default_rng(1)
        outputs = case.evaluate(lambda shape: np.ones(shape, bool))[1]
        return replace(case, grads=tuple(random_array(rng, output.shape, dtype) for output, dtype in outputs))


@dataclass(frozen=True)
class Case:
    spec: Spec
    tensors: dict[str, Array] = field(repr=False)
    options: dict
    grads: tuple[Array | None, ...] = field(repr=False)  # incoming, for each output
    wanted: tuple[str, ...]  # the tensors that require a gradient

    def with_tensors(self, **tensors):
        return replace(self, tensors=self.tensors | tensors)

    def with_options(self, **options):
        return replace(self, options=self.options | options)

    @property
    def main(self):
        """The name of the first tensor, which the others must fit."""
        return next(iter(self.tensors))

    @property
    def updated(self):
        return tuple(name for name in self.spec.updated if name in self.tensors and self.options["training"])

    @property
    def absent(self):
        """The optional tensors that were left out, for functions that give them no default."""
        return dict.fromkeys(name for name in (*self.spec.optional, *self.spec.updated) if name not in self.tensors)

    def evaluate(self, mask):
        variables = {name: Variable(array.values, dtype=array.dtype) for name, array in self.tensors.items()}
        options = {name: value for name, value in self.options.items() if name != "seed"}
        with np.errstate(all="ignore"):
            return variables, self.spec.reference(mask, **variables, **options)


@dataclass
class Result:
    outputs: list[Array]
    grads: dict[str, Array]
    updated: dict[str, Array] = field(default_factory=dict)

    def named(self):
        outputs = {f"output {index}": array for index, array in enumerate(self.outputs)}
        return outputs | {f"grad {name}": array for name, array in self.grads.items()} | self.updated


def expected(case, mask=None):
    """The oracle's (value with its bound, dtype), named as in Result.named."""
    variables, outputs = case.evaluate(
        mask or (lambda shape: philox.kept(shape, case.options["p"], case.options["seed"]))
    )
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


def check(driver, case):
    """Runs the case and compares all its outputs and gradients with the oracle."""
    result = driver.run(case)
    tensors = {name: (array.shape, array.dtype, array.layout) for name, array in case.tensors.items()}
    assert_matches(result, expected(case), f"{case.spec} with {tensors} and {case.options}")
    return result


def assert_same_bits(first, second):
    """But for the sign of zero, which reading gradients out of a graph loses."""
    assert first.named().keys() == second.named().keys()
    for name, array in first.named().items():
        assert array.dtype == second.named()[name].dtype, name
        assert (array.values + 0).tobytes() == (second.named()[name].values + 0).tobytes(), name
