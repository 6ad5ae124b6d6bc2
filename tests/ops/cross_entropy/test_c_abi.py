"""The ops that are steps of a loss. Each way of taking it must give the answers of the op `cross_entropy`."""

from dataclasses import replace

import numpy as np
import pytest

from lightop._ops import OPS
from tests.ops.cross_entropy.cases import CROSS_ENTROPY, EVERYTHING, attributes
from tests.oracle.arrays import FLOATS, Array, random_array
from tests.oracle.comparison import Result, assert_matches, expected

OPTIONS = pytest.mark.parametrize("options", [{}, EVERYTHING], ids=["plain", "everything"])


def check_in_place(c_abi, case):
    case = replace(case, grads=(Array(np.ones(case.grads[0].shape)),))
    results = c_abi.call(OPS["cross_entropy_in_place"], case.tensors, attributes(case.options))
    assert_matches(Result([results["losses"]], {"logits": results["logits"]}), expected(case), str(case.tensors))


@OPTIONS
@pytest.mark.parametrize("dtype", FLOATS)
def test_logits_become_their_gradient(c_abi, dtype, options):
    # The last no longer fits in a multiprocessor's shared memory.
    for shape in ((3, 5, 40), (5, 2311), (40, 4200), (3, 20_000), *[(2, 120_008)] * (dtype == "bfloat16")):
        check_in_place(c_abi, CROSS_ENTROPY.case(shape, dtype, **options))


def test_a_block_takes_rows_in_turn_and_their_ends_may_be_odd(c_abi):
    case = CROSS_ENTROPY.case((4500 if c_abi.device == "cuda" else 70, 2200), "float32")
    check_in_place(c_abi, case)
    check_in_place(c_abi, CROSS_ENTROPY.case((1, 9003), "float16"))


@pytest.mark.parametrize("layout", ["transposed", "every_other", "padded_rows", "misaligned", "reversed"])
def test_logits_of_any_layout_become_their_gradient(c_abi, layout):
    check_in_place(c_abi, CROSS_ENTROPY.case((5, 2311), "bfloat16").laid_out(layout))


@OPTIONS
@pytest.mark.parametrize(
    ("shape", "cuts", "parts"),
    [((3, 5, 40), [17], 1), ((7, 3), [0, 1, 1], 2), ((4, 5000), [], 7), ((3, 9001), [256, 4099], 3)],
)
def test_the_terms_of_parts_give_the_whole(c_abi, shape, cuts, parts, options):
    case = CROSS_ENTROPY.case(shape, "bfloat16" if parts > 1 else "float32", **options)
    logits, targets, attrs = case.tensors["logits"], case.tensors["targets"], attributes(case.options)
    own = {name: attrs[name] for name in ("ignore_index", "softcap")}
    whole = {name: value for name, value in attrs.items() if name != "softcap"} | {"class_count": shape[-1]}
    ranks = [
        {"logits": replace(logits, values=values), "targets": targets}
        | {"class_ids": Array.of(ids, "int64"), "part_ids": Array.of(np.arange(parts), "int32")}
        for values, ids in zip(np.split(logits.values, cuts, -1), np.split(np.arange(shape[-1]), cuts), strict=True)
    ]
    terms = [c_abi.call(OPS["cross_entropy_terms"], rank, own)["terms"] for rank in ranks]
    gathered = {
        "terms": Array(np.concatenate([each.values for each in terms], -2), layout="transposed"),
        "targets": targets,
    }
    results = c_abi.call(OPS["cross_entropy_of_terms"], gathered, whole)
    assert results["count"].values == (targets.values != -100).sum()
    np.testing.assert_allclose(results["loss"].values, results["losses"].values.sum(), rtol=1e-6)

    gathered["grad_losses"], whole["grad_terms_dtype"], own["grad_logits_dtype"] = (
        case.grads[0],
        "float32",
        logits.dtype,
    )
    slopes = c_abi.call(OPS["cross_entropy_of_terms_backward"], gathered, whole)["grad_terms"].values
    gradients = [
        c_abi.call(OPS["cross_entropy_terms_backward"], rank | {"terms": saved, "grad_terms": Array(grad)}, own)
        for rank, saved, grad in zip(ranks, terms, np.split(slopes, len(ranks), -2), strict=True)
    ]
    gradient = replace(logits, values=np.concatenate([each["grad_logits"].values for each in gradients], -1))
    assert_matches(Result([results["losses"]], {"logits": gradient}), expected(case))

    last = ranks[-1] | {"terms": terms[-1], "grad_terms": Array(slopes[..., -parts:, :])}
    overwritten = c_abi.call(OPS["cross_entropy_terms_in_place"], last, {"softcap": own["softcap"]})["logits"]
    np.testing.assert_array_equal(overwritten.values, gradients[-1]["grad_logits"].values)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_scaled_gradient_is_rounded_once(c_abi, dtype):
    for shape, layout in [((33, 64), "dense"), ((5, 9001), "misaligned"), ((3, 4, 21), "transposed"), ((), "dense")]:
        x = random_array(np.random.default_rng(0), shape).laid_out(layout)
        y = c_abi.call(OPS["cross_entropy_scale"], {"x": x, "factor": Array.of(-0.375)}, {"out_dtype": dtype})["y"]
        np.testing.assert_array_equal(y.values, Array.of(x.values * -0.375, dtype).values)


def test_a_gradient_may_have_another_dtype_than_its_logits(c_abi):
    case = CROSS_ENTROPY.case((5, 300), "bfloat16")
    stats = c_abi.call(OPS["cross_entropy"], case.tensors, {"for_backward": True})["stats"].laid_out("transposed")
    inputs = case.tensors | {"stats": stats, "grad_losses": case.grads[0]}
    gradient = c_abi.call(OPS["cross_entropy_backward"], inputs, {"grad_logits_dtype": "float32"})["grad_logits"]
    assert_matches(Result([], {"logits": gradient}), {"grad logits": (expected(case)["grad logits"][0], "float32")})


@pytest.mark.parametrize("target", [40, -1, 2**32, 2**32 + 3])
def test_a_target_that_is_no_class_makes_only_its_row_nan(c_abi, target):
    case = CROSS_ENTROPY.case((6, 40))
    case = case.with_tensors(targets=Array.of([3, target, -100, 39, 0, 1], "int64"))
    result = c_abi.run(case)
    for values in (result.outputs[0].values[:, None], result.grads["logits"].values):
        assert np.isnan(values[1]).all()
        assert np.isfinite(np.delete(values, 1, 0)).all()
    assert np.isnan(result.outputs[1].values)
