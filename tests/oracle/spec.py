"""What an op's cases file says about it, and one call of it."""

import functools
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
from hypothesis import strategies as st

from tests.oracle.arrays import FLOATS, Array, random_array
from tests.oracle.autodiff import Variable


def row_shapes(min_rank):
    leading = st.lists(st.integers(0, 6), min_size=min_rank - 1, max_size=3)
    width = st.integers(1, 70) | st.builds(lambda n, d: 64 * n + d, st.integers(1, 40), st.integers(-1, 1))
    return st.builds(lambda rows, width: (*rows, width), leading, width)


@dataclass(frozen=True)
class Layer:
    """A layer that wraps an op. Without `inputs`, its family's tests check it in place of the generic ones."""

    name: str
    inputs: tuple[str, ...] = ()  # the op's tensors that forward takes
    arguments: tuple = ()  # of the constructor
    keywords: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)  # of the op, that give what the layer does in evaluation
    state: tuple[str, ...] = ()  # the op's tensors that it holds
    shape: tuple | None = None  # of its case, if not the spec's first
    drop_rate: float | None = None  # that the arguments give it in training

    def __str__(self):
        return self.name


@dataclass(frozen=True, eq=False)
class Spec:
    """All that the generic checks need to know about an op. Only the first three fields have no default."""

    name: str  # of the function
    # (mask, **tensors as Variables, **options) -> [(Variable, dtype), ...]. mask(shape) says what dropout keeps.
    reference: Callable
    # (shape, options) -> {argument: its shape}. The others must fit the first.
    tensor_shapes: Callable | None

    # ---- Shapes

    # The first two are small, and with the forms they reach each declared op behind the function.
    shapes: tuple = ((3, 5, 40), (4, 1), (7, 3), (2, 3, 2, 2, 17), (19,), (300, 96), (33, 255), (5, 1023), (3, 8193))
    empty_shapes: tuple = ((0, 8), (3, 0), (2, 0, 5))
    # By device: enough to reach every path of its kernels. The emulator takes the CPU's, unless it has its own.
    large_shapes: dict = field(
        default_factory=lambda: {"cpu": ((70001, 3), (130, 2052)), "cuda": ((700_001, 5), (2_500, 3072), (701, 8191))}
    )
    shape_strategy: st.SearchStrategy = field(default_factory=lambda: row_shapes(1))
    # For an op whose "shape" is not just its first tensor's: (a tensor's shape) -> one of its own of about that size
    shape_like: Callable | None = None

    # ---- Tensors

    optional: tuple[str, ...] = ()
    # Those that get no gradient, each with a function from normal values to its own.
    constants: dict[str, Callable] = field(default_factory=dict)
    same_dtype: tuple[str, ...] = ()  # those that must share one
    own_extents: tuple[str, ...] = ()  # those with an extent that no earlier tensor fixes
    broadcasting: tuple[str, ...] = ()
    broadcast_shape: Callable = lambda shape: shape  # that those broadcast to
    # Those that a call changes, and (**tensors as Variables, **options) -> their new values by name
    updated: tuple[str, ...] = ()
    updates: Callable | None = None

    # ---- Options

    options: dict = field(default_factory=dict)
    variants: tuple[dict, ...] = ()  # other values, each worth a case
    forms: tuple[dict, ...] = ({},)  # those that lead to different kernels. Each is tried at every shape.
    fit_options: Callable = lambda shape, options: {}  # those that must suit the shape
    bad_options: dict[str, tuple] = field(default_factory=dict)  # numbers that the first shape's call must refuse

    # ---- What else is expected

    layers: tuple[Layer, ...] = ()
    activations_kept: float = 1  # by backward, in units of the first tensor's bytes
    # (options) -> the axes of a first tensor of rank 3 that stay split across devices. None leaves that to its family.
    split_axes: Callable | None = lambda options: (0, 1)
    # For random ops: () -> (tensors, a function from the outputs for those tensors to the mask)
    mask_probe: Callable | None = None
    exact_specials: bool = False  # NaN and the two infinities may not stand for each other
    gpu_dtypes: tuple[str, ...] = FLOATS  # in which the function runs the op on a GPU, and composes no substitute
    gpu_reference: Callable | None = None  # if the GPU rounds at more steps
    # If `reference` must allow for several orders of rounding: one for that of the CPU's kernels alone
    cpu_kernel_reference: Callable | None = None
    results: int | None = None  # how many of the function's the reference gives, if the rest are integers
    # What a test that takes this spec must patch to return True, for the function never to compose a substitute.
    forcing: str | None = None
    called: str = ""  # the function, if the spec has the name of one of its ops instead
    generic: bool = True  # else its family's tests take the place of the generic checks

    # ---- The C ABI

    # (case) -> the same call with the declared op's tensors and results, if the function reshapes or drops any
    as_declared: Callable = lambda case: case
    # (that case) -> the declared op and its attributes, as a C program would work them out, and any Arrays it packs
    lower: Callable = lambda case: (case.spec.name, case.options)
    # For the fuzzer: likely values, by the end of an attribute's name
    likely_attributes: dict[str, tuple] = field(default_factory=dict)
    # and (drawer, attributes and extents by name), which changes those to meet checks that chance would rarely meet
    meet_checks: Callable = lambda drawer, known: None
    # and (rng, the declared op, its attributes and its inputs' shapes) -> vectors whose values the CPU checks, by name
    valid_vectors: Callable = lambda rng, op, known: {}

    def __str__(self):
        return self.name

    @property
    def function_name(self):
        return self.called or self.name

    def function(self, api):
        function = getattr(api, self.function_name)
        return function if self.results is None else lambda **arguments: function(**arguments)[: self.results]

    @property
    def option_names(self):
        return {name for options in (self.options, *self.variants, *self.forms) for name in options}

    @functools.cached_property
    def declared_cases(self):
        """By the name of each declared op behind the function, a small call that reaches it."""
        cases = [self.case(shape, **form).declared for shape in self.shapes[:2] for form in self.forms]
        return {self.lower(case)[0]: case for case in reversed(cases)}

    @property
    def op_names(self):
        return set(self.declared_cases) if self.generic else {self.name}

    @functools.cached_property
    def strictest(self):
        """With the tightest bounds that the CPU's kernels are held to."""
        return replace(self, reference=self.cpu_kernel_reference) if self.cpu_kernel_reference else self

    def dtypes_on(self, device):
        return self.gpu_dtypes if device == "cuda" else FLOATS

    def case(self, shape=None, dtype="float32", dtypes=None, without=(), **options):
        """A random call. `dtypes` overrides `dtype` for some of the tensors."""
        shape, dtypes = self.shapes[0] if shape is None else shape, dict(dtypes or {})
        key = self, repr((shape, dtype, dtypes, without, options))
        if key in _RECENT_CASES:
            return _RECENT_CASES[key]
        for name in self.same_dtype:
            dtypes |= dict.fromkeys(self.same_dtype, dtypes[name]) if name in dtypes else {}
        options |= self.fit_options(shape, self.options | options)
        rng = np.random.default_rng(zlib.crc32(repr((self.name, shape)).encode()))
        tensors = self.draw(rng, shape, self.options | options, lambda name: dtypes.get(name, dtype), without)
        return _remembered(key, self.case_with(tensors, **options))

    def case_like(self, shape, *arguments, **options):
        """A random call of about the size of a tensor of that shape."""
        return self.case(self.shape_like(shape) if self.shape_like else shape, *arguments, **options)

    def draw(self, rng, shape, options, dtype_of, without):
        """A subclass replaces this if its tensors' values depend on each other."""
        shapes = {name: own for name, own in self.tensor_shapes(shape, options).items() if name not in without}
        tensors = {name: random_array(rng, own, dtype_of(name), mean=0.5) for name, own in shapes.items()}
        return tensors | {name: make(tensors[name]) for name, make in self.constants.items() if name in tensors}

    def case_with(self, tensors, **options):
        wanted = tuple(name for name in tensors if name not in self.constants)
        case, rng = Case(self, tensors, self.options | options, (), wanted), np.random.default_rng(1)
        outputs = case.evaluate(lambda shape: np.ones(shape, bool))[1]
        return replace(case, grads=tuple(random_array(rng, output.shape, dtype) for output, dtype in outputs))


@dataclass(frozen=True)
class Case:
    spec: Spec
    tensors: dict[str, Array] = field(repr=False)
    options: dict
    grads: tuple[Array | None, ...] = field(repr=False)  # incoming, for each output
    wanted: tuple[str, ...]  # the tensors that require a gradient
    answers: dict = field(default_factory=dict, init=False, repr=False)  # the oracle's so far, by formula

    def with_tensors(self, **tensors):
        return replace(self, tensors=self.tensors | tensors)

    def with_options(self, **options):
        return replace(self, options=self.options | options)

    def laid_out(self, layout):
        tensors = {name: array.laid_out(layout) for name, array in self.tensors.items()}
        return replace(self, tensors=tensors, grads=tuple(grad and grad.laid_out(layout) for grad in self.grads))

    @functools.cached_property
    def declared(self):
        return self.spec.as_declared(self)

    @property
    def main(self):
        """The name of the first tensor, which the others must fit."""
        return next(iter(self.tensors))

    @property
    def updated(self):
        return tuple(name for name in self.spec.updated if name in self.tensors and self.options.get("training", True))

    @property
    def absent(self):
        """The optional tensors that were left out, for functions that give them no default."""
        return dict.fromkeys(name for name in (*self.spec.optional, *self.spec.updated) if name not in self.tensors)

    def evaluate(self, mask, reference=None):
        variables = {name: Variable(array.values, dtype=array.dtype) for name, array in self.tensors.items()}
        options = {name: value for name, value in self.options.items() if name != "seed"}
        with np.errstate(all="ignore"):
            return variables, (reference or self.spec.reference)(mask, **variables, **options)


# A test runs on each driver in turn, and those share its cases and their answers.
_RECENT_CASES = {}
_MOST_CASES, _MOST_ELEMENTS = 100, 2**20


def _remembered(key, case):
    if sum(array.values.size for array in case.tensors.values()) <= _MOST_ELEMENTS:
        for array in (*case.tensors.values(), *case.grads):
            np.asarray(array.values).flags.writeable = False
        _RECENT_CASES[key] = case
        if len(_RECENT_CASES) > _MOST_CASES:
            del _RECENT_CASES[next(iter(_RECENT_CASES))]
    return case
