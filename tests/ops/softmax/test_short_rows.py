"""Short 16-bit rows have GPU kernels of their own, with a build for each count of chunks to a lane."""

import itertools

import numpy as np
import pytest

from tests.ops import SPECS
from tests.oracle.arrays import FLOATS, Array, random_array
from tests.oracle.comparison import check

ATTENTION = SPECS["scale_mask_softmax_dropout"]
# Each count of chunks and of lanes, full and barely begun, and the widths on either side of the kernels' range.
STAGED = (4, 5, 11, 13, 19, 23, 28, 29, 49, 55, 57, 77, 100, 111, 113, 197, 223, 225, 449, 577, 767, 895, 897)
WIDTHS = (*STAGED, 8, 16, 24, 32, 56, 128, 200, 384, 392, 520, 768, 776)


@pytest.mark.parametrize("width", WIDTHS)
def test_widths(device_kernels, width):
    dtype, queries = ("float16", "bfloat16")[WIDTHS.index(width) % 2], 3000 // width + 2
    for without, options in [((), {}), (("bias",), {"causal": True}), (("masked_out",), {"p": 0.0})]:
        check(device_kernels, ATTENTION.case((2, 2, queries, width), dtype, without=without, **options))
    for name in ("softmax", "log_softmax"):
        check(device_kernels, SPECS[name].case((4 * queries + 1, width), dtype))


@pytest.mark.parametrize("width", [37, 40])
@pytest.mark.parametrize("bias_dtype", FLOATS)
def test_every_way_to_broadcast(device_kernels, width, bias_dtype):
    whole, rng = (2, 3, 5, width), np.random.default_rng(0)
    shapes = [*itertools.product(*((1, extent) for extent in whole)), whole[1:], whole[3:], ()]
    case = ATTENTION.case(whole, "bfloat16")
    for mask_shape, bias_shape in zip(shapes, shapes[::-1], strict=True):
        mask, bias = Array.of(rng.random(mask_shape) < 0.3, "bool"), random_array(rng, bias_shape, bias_dtype)
        check(device_kernels, case.with_tensors(masked_out=mask, bias=bias))


@pytest.mark.parametrize("p", [0.0, 0.3, 0.9999, 0.99999, 1.0])
def test_a_row_harms_neither_of_the_neighbours_that_share_its_chunks(device_kernels, p):
    """The rows have a NaN, one visible key, and none."""
    case = ATTENTION.case((7, 21), "float16", without=("bias",), p=p)
    x, hidden = case.tensors["x"].values.copy(), np.zeros((7, 21))
    x[1, 20], hidden[3, 1:], hidden[5] = np.nan, 1, 1
    result = check(device_kernels, case.with_tensors(x=Array.of(x, "float16"), masked_out=Array.of(hidden, "bool")))
    y = result.outputs[0].values
    assert np.isnan(y).any(1).tolist() == [row == 1 for row in range(7)]
    assert not y[5].any()


@pytest.mark.parametrize("width", [17, 24, 27, 28])
def test_enough_rows_for_a_lane_to_take_its_most_chunks(device_kernels, width):
    rows = 70_001 if device_kernels.device == "cuda" else 4_001
    check(device_kernels, ATTENTION.case((rows, width), "float16"))


@pytest.mark.cuda
@pytest.mark.parametrize("shape", [(8, 6, 197, 197), (2, 2, 577, 577), (3, 2, 500, 895), (9, 4, 200, 384)], ids=str)
def test_attention_shapes(device_kernels, shape):
    check(device_kernels, ATTENTION.case(shape, "bfloat16", without=("bias",)))
