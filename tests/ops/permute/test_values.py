"""permute moves every bit to its place, whatever the rank, element size, strides and alignment."""

import math
from ctypes import byref

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from lightop._core import abi
from lightop._ops import OPS
from lightop._ops.permute.axis_order import packed_order
from tests.drivers.c_driver import GUARD_BYTES, POISON, Buffer
from tests.ops import SPECS
from tests.oracle.arrays import Array
from tests.oracle.comparison import check

DTYPE_OF_SIZE = {1: "uint8", 2: "float16", 4: "float32", 8: "int64", 16: "complex128"}
each_size = pytest.mark.parametrize("size", DTYPE_OF_SIZE)

# Shapes with several tiles along an axis, ragged last tiles, short axes and long ones.
CASES = [
    ((), ()),
    ((9000,), (0,)),
    ((3, 0, 5), (2, 0, 1)),
    ((136, 260), (1, 0)),
    ((131, 197), (1, 0)),
    ((132, 197), (1, 0)),
    ((197, 132), (1, 0)),
    ((2, 3, 52, 60), (0, 2, 3, 1)),
    ((2, 52, 60, 3), (0, 3, 1, 2)),
    ((2, 3, 100, 124), (0, 2, 3, 1)),
    ((2, 100, 124, 3), (0, 3, 1, 2)),
    ((2, 511, 72), (0, 2, 1)),
    ((2, 72, 511), (0, 2, 1)),
    ((40, 3, 44, 5), (2, 3, 1, 0)),
    ((5, 3, 44, 40), (1, 3, 2, 0)),
    ((3, 2, 1100), (0, 2, 1)),
    ((3, 1100, 2), (0, 2, 1)),
    ((4, 1101), (1, 0)),
    ((1101, 4), (1, 0)),
    ((9, 300, 33), (1, 0, 2)),
    ((300, 3, 136), (1, 0, 2)),
    ((2, 37, 12, 16), (0, 2, 1, 3)),
    ((5, 41, 33, 3), (2, 1, 0, 3)),
    ((7, 1, 12, 1, 9, 20), (5, 3, 0, 4, 1, 2)),
    ((2,) * 15 + (1,), tuple(reversed(range(16)))),
    ((2, 1, 2, 3, 2, 2, 1, 2, 2, 2, 1, 2, 3, 2, 1, 2), (9, 3, 14, 0, 7, 12, 5, 1, 10, 2, 8, 13, 4, 11, 6, 15)),
]


def check_copy(driver, size, stored_shape, dims, view=lambda x: x, shifts=(0, 0), backward=False):
    """Permutes a view of random bytes. `shifts` misalign the source and the target, in elements."""
    noise = np.random.default_rng(0).integers(0, 256, math.prod(stored_shape) * size, np.uint8)
    stored = noise.view(f"V{size}").reshape(stored_shape)
    x, dtype = view(stored), DTYPE_OF_SIZE[size]
    source = Buffer(driver.device, noise, shift=shifts[0] * size)
    target = Buffer(driver.device, np.full(x.nbytes, POISON, np.uint8), GUARD_BYTES, shifts[1] * size)
    given, result = abi.TensorType(x.shape, dtype).view(), abi.CTensor()
    given.data = source.address + x.ctypes.data - stored.ctypes.data
    given.strides[: x.ndim] = [stride // size for stride in x.strides]

    attrs = {"order": packed_order(np.argsort(dims).tolist() if backward else dims, x.ndim)}
    attrs |= {"grad_x_dtype": dtype} if backward else {}
    call = abi.make_call(OPS["permute_backward" if backward else "permute"], [given], [result], attrs)
    abi.check(abi.library().lightop_infer(byref(call)))
    result.data = target.address
    abi.check(abi.library().lightop_run(byref(call), byref(driver.context())))

    assert tuple(result.shape[: result.rank]) == x.transpose(dims).shape
    np.testing.assert_array_equal(target.read(), np.frombuffer(x.transpose(dims).tobytes(), np.uint8))
    source.assert_untouched()


@each_size
@pytest.mark.parametrize(("shape", "dims"), CASES, ids=str)
def test_bits(c_abi, size, shape, dims):
    check_copy(c_abi, size, shape, dims)


@pytest.mark.parametrize(("shape", "dims"), CASES, ids=str)
def test_gradient_op_undoes_the_order(device_kernels, shape, dims):
    check_copy(device_kernels, 2, shape, dims, backward=True)


@each_size
@pytest.mark.parametrize("shifts", [(1, 0), (0, 1), (2, 3)], ids=str)
@pytest.mark.parametrize("dims", [(0, 1, 2), (1, 0, 2), (2, 0, 1)], ids=str)
def test_misaligned(device_kernels, size, shifts, dims):
    check_copy(device_kernels, size, (12, 20, 40), dims, shifts=shifts)


@hypothesis.settings(max_examples=150)
@hypothesis.given(data=st.data())
def test_random_views(device_kernels, data):
    shape = []
    for extent in data.draw(st.lists(st.sampled_from([1, 2, 3, 4, 5, 8, 12, 17, 32, 70, 132]), min_size=1, max_size=8)):
        shape.append(extent if math.prod(shape) * extent <= 30_000 else 1)
    cuts = st.sampled_from([slice(None)] * 4 + [slice(None, None, -1), slice(None, None, 2), slice(-4, None), slice(1)])
    index = tuple(data.draw(cuts) for _ in shape)
    repeats = data.draw(st.sampled_from([(), (), (3,), (4,)]))
    dims = data.draw(st.permutations(range(len(repeats) + len(shape))))

    def view(stored):
        return np.broadcast_to(stored[index], repeats + stored[index].shape)

    size, shifts = data.draw(st.sampled_from(list(DTYPE_OF_SIZE))), data.draw(st.sampled_from([(0, 0), (0, 1), (2, 0)]))
    check_copy(device_kernels, size, shape, dims, view, shifts)


@pytest.mark.parametrize("order", [0x00, 0x12, 0x110, 0x301, -1])
def test_an_order_must_name_each_axis_once(order):
    with pytest.raises(ValueError, match="order must name each of the 2 axes once"):
        abi.infer(OPS["permute"], [abi.TensorType((2, 3), "int8")], {"order": order})


def test_unknown_extents_move_too():
    (y,) = abi.infer(OPS["permute"], [abi.TensorType((None, 3, 5), "bool")], {"order": 0x021})
    assert y.shape[: y.rank] == [3, 5, abi.UNKNOWN]


def test_a_gradient_keeps_its_dtype():
    with pytest.raises(TypeError, match="grad_x_dtype must be float16, got float32"):
        abi.infer(OPS["permute_backward"], [abi.TensorType((2,), "float16")], {"order": 0, "grad_x_dtype": "float32"})


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_float8_is_kept(dtype):
    attrs = {"order": 0, "grad_x_dtype": dtype}
    for op in ("permute", "permute_backward"):
        given = {attr.name: attrs[attr.name] for attr in OPS[op].attrs}
        assert abi.output_dtypes(OPS[op], [abi.TensorType((2,), dtype)], given) == [dtype]
    with pytest.raises(TypeError, match=f"x must be float32, float16 or bfloat16, got {dtype}"):
        abi.infer(OPS["rmsnorm"], [abi.TensorType((2,), dtype)], {})


def test_float64_and_its_gradient(framework):
    check(framework, SPECS["permute"].case(dtype="float64"))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64", "bool"])
def test_other_dtypes(eager_framework, dtype):
    x = Array(np.arange(24.0).reshape(2, 3, 4) % (2 if dtype == "bool" else 24), dtype)
    y = eager_framework.array(eager_framework.api.permute(eager_framework.tensor(x), [2, 0, 1]))
    assert y.dtype == dtype
    np.testing.assert_array_equal(y.values, x.values.transpose(2, 0, 1))


@pytest.mark.parametrize(
    ("dims", "error", "message"),
    [
        *(
            (dims, ValueError, "dims must name each of the 2 axes of x once")
            for dims in ([0], [0, 0], [1, -1], [0, 2], [-3, 1], [0, 1, 2])
        ),
        (1, TypeError, "dims must be a sequence of integers, got int"),
        ("10", TypeError, "dims must be a sequence of integers, got str"),
        ([1.0, 0], TypeError, "each of dims must be an integer, got float"),
        ([True, False], TypeError, "each of dims must be an integer, got bool"),
    ],
)
def test_bad_dims(eager_framework, dims, error, message):
    with pytest.raises(error, match=f"lightop.permute: {message}"):
        eager_framework.api.permute(eager_framework.tensor(Array(np.ones((2, 3)))), dims)
