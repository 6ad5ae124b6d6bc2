"""The blocks as the teller runs them, the faults that similar kernels had, and exact results from every schedule."""

from dataclasses import replace

import numpy as np
import pytest

from lightop._core import abi
from lightop._core.abi import TensorType
from lightop._ops import OPS
from tests.ops import SPECS
from tests.ops.mlp.cases import EXPERTS, GATED, GPT_OSS, MLP, Block
from tests.oracle.arrays import FLOATS, Array, round_to
from tests.oracle.comparison import check
from tests.oracle.spec import Case

# The generic checks force the ops. A parameter of another name than `spec` leaves the choice to the teller.
each_block = pytest.mark.parametrize("block", [MLP, GATED, EXPERTS], ids=str)


@each_block
@pytest.mark.parametrize("dtype", FLOATS)
def test_as_the_teller_chooses(framework, block, dtype):
    for form in block.forms[FLOATS.index(dtype) % 2 :][: 1 if framework.traced else None]:
        check(framework, block.case(dtype=dtype, **form))


@each_block
def test_as_the_teller_chooses_with_other_options(eager_framework, block):
    check(eager_framework, block.case(without=block.optional, act="relu"))
    check(eager_framework, block.case(dtype="float32", dtypes={"x": "bfloat16"}, act="leaky_relu", act_param=0.25))
    for shape in block.empty_shapes:
        check(eager_framework, block.case(shape))


@each_block
@pytest.mark.parametrize("dtype", FLOATS)
def test_the_cpu_rounds_only_what_it_stores(cpu_c_abi, block, dtype):
    for shape in block.shapes[:3]:
        for form in block.forms:
            check(cpu_c_abi, block.strictest.case(shape, dtype, **form))


@pytest.mark.parametrize("spec", [MLP, GATED], ids=str)
def test_transposed_views_of_weights(eager_framework, spec):
    """Paddle and OneFlow would copy them, so there the function calls the op for the weights that they view."""
    case = spec.case()
    weights = {name: array.laid_out("transposed") for name, array in case.tensors.items() if len(array.shape) == 2}
    check(eager_framework, case.with_tensors(**weights))


def routed(ids, experts, **options):
    ids = np.array(ids, np.float64)
    case = EXPERTS.case(Block((len(ids), 16), 8, None, experts, ids.shape[1]), "bfloat16", **options)
    return case.with_tensors(topk_ids=Array(ids, "int32"))


@pytest.mark.parametrize("ids", [[[0]] * 3 + [[2]] * 5, [[0, -1], [-1, -1]], [[-1, -1], [-1, -1]]])
def test_idle_experts_and_slots_without_one(driver, ids):
    result, ids = check(driver, routed(ids, 4)), np.array(ids)
    assert not result.outputs[0].values[(ids < 0).all(1)].any()
    assert not result.grads["topk_weights"].values[ids < 0].any()
    for name in ("w1", "w2", "b1", "b2"):
        assert not result.grads[name].values[[1, 3]].any()


def test_an_unrouted_slot_does_not_train_the_router(eager):
    values = {"x": [[1]], "w1": [[[1], [1]]], "w2": [[[3]]], "topk_weights": [[0.5, np.nan]]}
    tensors = {name: Array(np.array(each, np.float64)) for name, each in values.items()}
    case = EXPERTS.case_with(tensors | {"topk_ids": Array(np.array([[0.0, -1]]), "int64")}, act="relu")
    result = eager.run(replace(case, grads=(Array(np.ones((1, 1))),)))
    assert result.outputs[0].values.tolist() == [[1.5]]
    assert result.grads["topk_weights"].values.tolist() == [[3, 0]]


@pytest.mark.parametrize("name", ["x", "gradient"])
def test_a_nan_stays_with_its_token_and_its_expert(c_abi, name):
    """A group's last step of the depth must not read the next group's rows, even to multiply them by zero."""
    case = routed([[0]] * 3 + [[1]] + [[2]] * 4, 3)
    values = (case.tensors["x"] if name == "x" else case.grads[0]).values.copy()
    values[3] = np.nan
    poisoned = Array(values, "bfloat16")
    result = check(c_abi, case.with_tensors(x=poisoned) if name == "x" else replace(case, grads=(poisoned,)))
    assert np.isfinite(result.grads["w1"].values).all((1, 2)).tolist() == [True, False, True]


@pytest.mark.parametrize("bad", [-2, 4, 2**30])
def test_an_id_that_names_no_expert(driver, bad):
    case = routed([[0, 1], [2, bad], [3, -1]], 4)
    if driver.mode == "eager" and driver.device == "cpu":
        with pytest.raises(ValueError, match=f"topk_ids must be from 0 to 3, or -1 for none, got {bad}"):
            driver.run(case)
        return
    result = driver.run(case)
    for rows in (result.outputs[0], result.grads["x"]):
        assert np.isnan(rows.values).all(1).tolist() == np.isnan(rows.values).any(1).tolist() == [False, True, False]


def test_what_backward_keeps_is_in_the_order_of_the_slots(c_abi):
    case = routed([[2, 0], [-1, 2], [1, 0]], 3, without=("b1", "b2"))
    pre = c_abi.call(OPS["float_experts"], case.tensors, {"act": 10, "for_backward": True})["pre"].values
    x, w1, ids = (case.tensors[name].values for name in ("x", "w1", "topk_ids"))
    wanted = np.einsum("th,tkih->tki", x, w1[ids.astype(int)]) * (ids >= 0)[..., None]
    np.testing.assert_allclose(pre, wanted, rtol=2**-8, atol=1e-5)


def sparse_integers(rng, shape, dtype, density):
    return Array(rng.integers(-1, 2, shape) * (rng.random(shape) < density) * 1.0, dtype)


def exact_case(spec, block, dtype, weight_dtype, **options):
    """Few enough terms are not zero that every value between the products is a small integer, exact in 16 bits."""
    rng, options = np.random.default_rng(0), spec.options | options | {"act": "relu"}
    shapes = spec.tensor_shapes(block, options)
    tensors = {
        name: sparse_integers(rng, shape, weight_dtype, min(1, 8 / max(shape[-2:])))
        if name not in ("x", "b1", "b2", "topk_weights")
        else sparse_integers(rng, shape, dtype, 1)
        for name, shape in shapes.items()
    }
    if spec is EXPERTS:
        odds = np.append(0.1, 1 / np.arange(1, block.experts + 1))
        tensors["topk_ids"] = Array(rng.choice(len(odds), shapes["topk_ids"], p=odds / odds.sum()) - 1.0, "int64")
    incoming = sparse_integers(rng, (*block.x[:-1], block.outer), dtype, 1)
    return Case(spec, tensors, options, (incoming,), tuple(name for name in tensors if name != "topk_ids"))


def exact_answers(case):
    """By PyTorch in float64, which is many times faster than the oracle."""
    import torch

    t = {name: torch.tensor(array.values, device="cuda").requires_grad_() for name, array in case.tensors.items()}
    w = {
        name: each if case.options["weight_layout"] == "in_out" else each.mT
        for name, each in t.items()
        if each.ndim > 1
    }
    if case.spec is MLP:
        y = (t["x"] @ w["w1"] + t["b1"]).relu() @ w["w2"] + t["b2"]
    elif case.spec is GATED:
        y = ((t["x"] @ w["gate"]).relu() * (t["x"] @ w["up"])) @ w["down"]
    else:
        pre, limit = t["x"] @ w["w1"] + t["b1"][:, None], case.options.get("limit", np.inf)
        gate, up = (pre[..., ::2], pre[..., 1::2]) if "interleaved" in case.options else pre.chunk(2, -1)
        hidden = gate.clamp(max=limit).relu() * (up.clamp(-limit, limit) + case.options.get("up_offset", 0))
        chosen = t["topk_ids"] == torch.arange(len(pre), device="cuda")[:, None, None]
        y = ((hidden @ w["w2"] + t["b2"][:, None]) * (chosen * t["topk_weights"]).sum(-1, keepdim=True)).sum(0)
    grads = torch.autograd.grad(y, [t[name] for name in case.wanted], torch.tensor(case.grads[0].values, device="cuda"))
    return [each.numpy(force=True) for each in (y, *grads)]


@pytest.mark.cuda
@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("block", "shape"),
    [
        # Several waves and a tail; a few deep tiles; one row of tiles; an odd number of rows of tiles.
        *((each, Block((4500, 264), 2312, 520)) for each in (MLP, GATED)),
        *((each, Block((300, 4104), 776, 264)) for each in (MLP, GATED)),
        *((each, Block((100, 520), 4104, 264)) for each in (MLP, GATED)),
        (MLP, Block((20_000, 128), 384, 128)),
        (EXPERTS, Block((3000, 520), 264, 392, 8, 2)),
        (EXPERTS, Block((1100, 136), 136, 136, 70, 8)),
        (EXPERTS, Block((3, 520), 72, 520, 40, 4)),
    ],
    ids=str,
)
@pytest.mark.parametrize(("dtype", "weight_dtype", "form"), [("bfloat16", "bfloat16", 0), ("float16", "float32", 1)])
def test_integers_give_exact_results(device_kernels, block, shape, dtype, weight_dtype, form):
    options = block.forms[form] | ({"limit": 3.0} if block.forms[form] is GPT_OSS else {})
    case = exact_case(block, shape, dtype, weight_dtype, **options)
    result = device_kernels.run(case).named()
    for (name, got), wanted in zip(result.items(), exact_answers(case), strict=True):
        np.testing.assert_array_equal(got.values, round_to(wanted, got.dtype), name)


@pytest.mark.parametrize("shape", [Block((1, 8), 1, 17), Block((4, 4488), 41, 3), Block((3, 136), 4300, 16)], ids=str)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_linear_layers_on_a_few_rows(c_abi, shape, dtype):
    """A GPU streams their weights: in one piece, in several for each warp, and with more blocks than it holds."""
    check(c_abi, replace(SPECS["three_linears"].case(shape, dtype), wanted=()))


@pytest.mark.parametrize(
    ("rows", "trains", "is_left"), [(2**17, True, False), (2**20, True, True), (2**20, False, False)]
)
def test_long_sums_of_a_weights_gradient_are_left_to_the_framework(rows, trains, is_left):
    x, square, experts = (TensorType(shape, "bfloat16") for shape in [(rows, 512), (512, 512), (2, 512, 256)])
    routes = TensorType((rows, 2), "float32"), TensorType((rows, 2), "int32")
    for name, tensors in {
        "gated_mlp": [x, square, square, square],
        "float_experts": [x, TensorType((2, 512, 512), "bfloat16"), experts, *routes, None, None],
    }.items():
        verdict = abi.tell(OPS[name], tensors, {"act": 0, "for_backward": trains}, "cpu")
        assert verdict.supported
        assert ("over this many rows" in str(verdict.reason)) == is_left
