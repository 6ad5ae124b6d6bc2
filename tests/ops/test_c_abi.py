"""What only a caller of lightop.h can do. The driver checks the guard bytes of every call."""

import ctypes
from dataclasses import replace

import numpy as np
import pytest

from lightop._ops import OPS
from tests.drivers.c_driver import backwards_on_three_threads
from tests.ops import RANDOM_SPECS, SPECS
from tests.oracle import philox
from tests.oracle.arrays import Array
from tests.oracle.comparison import assert_matches, assert_same_bits, check, expected

each_op = pytest.mark.parametrize("spec", SPECS.values(), ids=str)


def shard_of(global_shape, offset):
    def int64s(values):
        return (ctypes.c_int64 * len(values))(*values)

    return {"shard_rank": len(offset), "global_shape": int64s(global_shape), "shard_offset": int64s(offset)}


@each_op
def test_misaligned_outputs(c_abi, spec):
    for shape, dtype in [((5, 64), "float16"), ((3, 1100), "float32"), ((2, 8, 16), "bfloat16")]:
        for form in spec.forms[:2]:
            check(c_abi, spec.case_like(shape, dtype, **form), misalign_outputs=True)


@each_op
def test_negative_strides(c_abi, spec):
    for form in spec.forms[:2]:
        check(c_abi, spec.case_like((5, 3, 16), **form).laid_out("reversed"))


@pytest.mark.cpu
@each_op
def test_bits_do_not_depend_on_the_threads(c_abi, spec):
    for shape, form in zip([(1100, 300), (3, 10, 6000)], spec.forms[:2] * 2, strict=False):
        case = spec.case_like(shape, **form)
        assert_same_bits(c_abi.run(case, parallel_for=backwards_on_three_threads), c_abi.run(case))


@pytest.mark.parametrize("spec", [spec for spec in RANDOM_SPECS.values() if spec.split_axes], ids=str)
@pytest.mark.parametrize("width", [16, 21, 3000])
@pytest.mark.parametrize("offset", [(0, 0), (2, 0), (0, 3), (4, 1)])
def test_a_shard_draws_its_part_of_the_whole_mask(c_abi, spec, width, offset):
    whole, rows = (9, 8, width), (5, 8 if offset[1] == 0 else 4)
    case = spec.case((*rows, width), "bfloat16")

    def mask(shape):
        """An axis that the mask broadcasts along has extent 1, in the whole as in the shard."""
        extents = [1 if local == 1 else extent for local, extent in zip(shape, whole, strict=True)]
        window = [slice(None) if n == 1 else slice(at, at + n) for at, n in zip((*offset, 0), shape, strict=True)]
        return philox.kept(extents, case.options["p"], case.options["seed"])[tuple(window)]

    assert_matches(c_abi.run(case, **shard_of(whole, (*offset, 0))), expected(case, mask))


@pytest.mark.parametrize("width", [64, 67])
@pytest.mark.parametrize("name", ["rn_dropout", "bias_dropout_add", "scale_mask_softmax_dropout"])
def test_mask_indices_past_32_bits(c_abi, name, width):
    first_row = 2**36 // width // 8 * 8
    case = SPECS[name].case((40, width), "float16")
    result = c_abi.run(case, **shard_of((2**40, width), (first_row, 0)))
    assert_matches(result, expected(case, lambda shape: philox.kept(shape, 0.2, 7, first=first_row * width)))


def test_a_shard_outside_its_tensor_is_refused(c_abi):
    with pytest.raises(
        ValueError, match=r"shard of shape \[4, 8\] at \[3, 0\] does not fit in the global shape \[6, 8\]"
    ):
        c_abi.run(SPECS["ln_dropout"].case((4, 8)), **shard_of((6, 8), (3, 0)))


def test_a_seed_tensor_holds_the_low_and_high_words(c_abi):
    x, seed = Array(np.ones((3, 40))), Array(np.array([5.0, 9.0]), "int64", "reversed")
    y = c_abi.call(OPS["rn_dropout"], {"x": x, "seed": seed}, {"p": 0.5, "fixed_seed": 1})["y"]
    assert ((y.values != 0) == philox.kept(x.shape, 0.5, 5 + (9 << 32))).all()


def test_backward_reads_statistics_of_any_layout(c_abi):
    case = SPECS["layernorm"].case((6, 32), without=("weight", "bias"))
    stats = c_abi.call(OPS["layernorm"], case.tensors, {"for_backward": True})["stats"]
    for layout in ("transposed", "misaligned", "padded_rows"):
        inputs = case.tensors | {"grad_y": case.grads[0], "stats": stats.laid_out(layout)}
        result = c_abi.run(case)
        result.grads["x"] = c_abi.call(OPS["layernorm_backward"], inputs, {"grad_x_dtype": "float32"})["grad_x"]
        assert_matches(result, expected(case))


@pytest.mark.parametrize("name", ["add_dropout", "bias_dropout_add"])
@pytest.mark.parametrize(("width", "offset"), [(16, 16), (16, 3), (9, 20)])
def test_a_shard_of_columns_draws_its_part_of_the_whole_mask(c_abi, name, width, offset):
    case = SPECS[name].case((5, width), "float16")
    result = c_abi.run(case, **shard_of((5, 40), (0, offset)))
    assert_matches(result, expected(case, lambda shape: philox.kept((5, 40), 0.2, 7)[:, offset : offset + width]))


@pytest.mark.parametrize("p", [0.0, 0.2])
def test_a_shard_of_queries_keeps_its_place_in_the_causal_mask(c_abi, p):
    spec = SPECS["scale_mask_softmax_dropout"]
    whole = spec.case((2, 9, 16), without=spec.optional, causal=True, p=p)
    rows = np.s_[:, 3:7]
    part = replace(
        whole, tensors={"x": Array(whole.tensors["x"].values[rows])}, grads=(Array(whole.grads[0].values[rows]),)
    )
    answers = {
        name: (want.rearranged(lambda array: array[rows]), dtype) for name, (want, dtype) in expected(whole).items()
    }
    assert_matches(c_abi.run(part, **shard_of((2, 9, 16), (0, 3, 0))), answers)


@pytest.mark.parametrize(
    ("attrs", "message"),
    [
        ({"act": 15}, r"act must be 0 \(identity\), 1 \(relu\), .* or 14 \(hardsigmoid\), got 15"),
        ({"channel_axis": 2}, "channel_axis must be 1 or -1, got 2"),
        ({"channel_axis": -1, "channels_last": True}, "channel_axis must be 1 for channels_last, got -1"),
    ],
)
def test_attributes_that_only_c_can_get_wrong(c_abi, attrs, message):
    with pytest.raises(ValueError, match=message):
        c_abi.call(OPS["bn_act"], {"x": Array(np.ones((2, 3, 3)))}, {"act": 0, "act_param": 0.0} | attrs)


def test_running_statistics_must_not_share_memory(c_abi):
    tensors = {"x": Array(np.ones((2, 3))), "running_mean": Array(np.ones(3), layout="broadcast")}
    with pytest.raises(ValueError, match="running_mean is updated in place, so its elements must not share memory"):
        c_abi.call(OPS["bn_relu"], tensors, {})
