"""The op that embeds and writes a cache: its embeddings against the oracle, and the cache against those."""

import itertools

import numpy as np
import pytest

from lightop._ops import OPS
from tests.ops import SPECS
from tests.ops.rope.cases import SHAPES, Shape
from tests.oracle.arrays import FLOATS, Array, random_array
from tests.oracle.comparison import Result, assert_matches, expected

SLOTS = 6


def arguments(case, first, v_depth=12, layout="dense"):
    rng, (q, k) = np.random.default_rng(0), (case.tensors[name] for name in "qk")
    y_dtype = case.options.get("out_dtype", k.dtype)
    kinds = {
        "v": ((*k.shape[:3], v_depth), k.dtype),
        "y_q": (q.shape, y_dtype),
        "y_k": (k.shape, y_dtype),
        "keys": ((*k.shape[:2], SLOTS, k.shape[3]), y_dtype),
        "values": ((*k.shape[:2], SLOTS, v_depth), k.dtype),
    }
    tensors = case.tensors | {name: random_array(rng, *kind) for name, kind in kinds.items()}
    tensors = {name: array.laid_out(layout) for name, array in tensors.items()}
    attrs = {name: value for name, value in case.options.items() if name not in ("layout", "out_dtype")}
    return tensors | {"slot": Array(np.array([first]), "int64")}, attrs | {"normalises": case.spec.name != "rope"}


def check(c_abi, case, first, **options):
    tensors, attrs = arguments(case, first, **options)
    got = c_abi.call(OPS["rope_append"], tensors, attrs)
    answers = {name: answer for name, answer in expected(case).items() if name.startswith("output")}
    assert_matches(Result([got["y_q"], got["y_k"]], {}), answers)
    for name, rows in (("keys", got["y_k"]), ("values", tensors["v"])):
        wanted = tensors[name].values.copy()
        for position in (each for each in range(rows.shape[2]) if 0 <= first + each < SLOTS):
            wanted[:, :, first + position] = rows.values[:, :, position]
        np.testing.assert_array_equal(got[name].values, wanted, name)


@pytest.mark.parametrize("name", ["rope", "rmsnorm_rope"])
def test_shapes(c_abi, name):
    for shape, dtype, interleaved in zip(SHAPES, itertools.cycle(FLOATS), itertools.cycle([False, False, True, True])):
        shape = shape._replace(positions=min(shape.positions, 2))
        check(c_abi, SPECS[name].case(shape, dtype, layout="BHSD", interleaved=interleaved), 3)


def test_options_strides_and_mixed_dtypes(c_abi):
    options = {"layout": "BHSD", "eps": 0.5, "weight_offset": 1.0, "out_dtype": "float16"}
    case = SPECS["rmsnorm_rope"].case(
        Shape(2, 2, 3, 2, 10, 6, "BS"), "bfloat16", {"cos": "float32"}, ("k_weight",), **options
    )
    for layout in ("transposed", "leading_swapped", "every_other", "misaligned", "reversed"):
        check(c_abi, case, 0, layout=layout)
    check(c_abi, case, 4, v_depth=300)


def test_a_position_without_a_slot_is_left_out(c_abi):
    case = SPECS["rope"].case(Shape(2, 3, 2, 1, 8, 8), layout="BHSD")
    for first in (-(2**63), -3, -1, SLOTS - 1, SLOTS, 2**63 - 1024):
        check(c_abi, case, first)


def test_empty_tensors(c_abi):
    for shape, v_depth in itertools.product((*SPECS["rope"].empty_shapes, Shape(1, 1, 2, 0, 4, 4)), (0, 3)):
        check(c_abi, SPECS["rope"].case(shape, layout="BHSD"), 1, v_depth=v_depth)


def test_bad_arguments(c_abi):
    tensors, attrs = arguments(SPECS["rmsnorm_rope"].case(layout="BHSD"), 0)
    for error, message, changes, options in (
        (ValueError, "q_weight must be absent without a norm", {}, {"normalises": False}),
        (ValueError, "values must have shape", {"values": tensors["keys"]}, {}),
        (TypeError, "keys must", {"keys": Array.of(tensors["keys"].values, "float16")}, {}),
    ):
        with pytest.raises(error, match=message):
            c_abi.call(OPS["rope_append"], tensors | changes, attrs | options)
