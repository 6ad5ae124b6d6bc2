"""W8A8Linear, MoEGemm and FusedExperts: their values, and their state through saving, copying and casting."""

import copy
import pickle
import re

import numpy as np
import pytest

from tests import ROOT
from tests.ops.quant_gemm.checkpoints import Experts, block, on_device
from tests.oracle.arrays import Array, random_array

STORED = ROOT / "tests/stored/quantised_layers.npz"
HIDDEN, INNER = 64, 40
W1 = Experts.random((3, 2 * INNER, HIDDEN), 4, 32, asymmetric=True, shuffled=True)
W2 = Experts.random((3, HIDDEN, INNER), 4, seed=1)
IDS = np.array([[0, 2], [2, -1], [1, 1], [-1, -1], [2, 0]])
RNG = np.random.default_rng(0)
INPUTS = {
    "x": random_array(RNG, (5, HIDDEN)),
    "topk_weights": random_array(RNG, IDS.shape),
    "topk_ids": Array(IDS * 1.0, "int64"),
}
WEIGHT, BIAS = random_array(RNG, (HIDDEN, HIDDEN)), random_array(RNG, (HIDDEN,))


def float_linear(driver, weight=WEIGHT, bias=BIAS):
    outs, ins = weight.shape
    is_paddle = driver.framework == "paddle"
    linear = driver.place(
        driver.library.nn.Linear(ins, outs, **{} if bias else {"bias_attr" if is_paddle else "bias": False})
    )
    driver.assign(linear.weight, Array(weight.values.T) if is_paddle else weight)
    if bias:
        driver.assign(linear.bias, bias)
    return linear


def rounded_rows(values):
    """What per-token quantisation leaves of them."""
    values = np.float32(values)
    scale = np.abs(values).max(-1, keepdims=True) / np.float32(127)
    return np.rint(values / scale) * scale.astype(np.float64)


def assert_near(got, wanted, tolerance=1e-5):
    assert got.shape == wanted.shape
    np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * np.abs(wanted).max(initial=0))


def model(driver, empty=False, **changes):
    """The layers inside a parent, through which they are loaded and cast."""
    api = driver.api
    if empty:
        options = {"group_size": 32, "scale_dtype": driver.library.float16, "has_zero_points": True, "has_g_idx": True}
        w1 = api.ExpertWeights.empty(3, 2 * INNER, HIDDEN, bits=4, **options | changes)
        w2, linear = api.ExpertWeights.empty(3, HIDDEN, INNER, bits=4), api.nn.W8A8Linear(HIDDEN, HIDDEN)
    else:
        w1, w2 = W1.packed(driver, "gptq", "float16"), W2.packed(driver)
        linear = api.nn.W8A8Linear.from_float(float_linear(driver))
    return driver.place(driver.library.nn.Sequential(linear, api.nn.FusedExperts(w1, w2)))


def run(driver, layers, inputs=None):
    x, weights, ids = inputs or map(driver.tensor, INPUTS.values())
    return driver.to_numpy(layers[1](layers[0](x), weights, ids))


def load(driver, layers, arrays):
    state = {name: on_device(driver, array).to("cpu") for name, array in arrays.items()}
    (layers.set_state_dict if driver.framework == "paddle" else layers.load_state_dict)(state)
    return layers


def arrays_of(layers):
    return {name: np.array(tensor.cpu().numpy()) for name, tensor in layers.state_dict().items()}


@pytest.mark.parametrize(
    ("leading", "has_bias"), [((5,), True), ((), False), ((2, 3, 2), True), ((0,), True), ((2, 0), False)]
)
def test_linear(framework, leading, has_bias):
    rng = np.random.default_rng(1)
    x, weight, bias = (random_array(rng, shape) for shape in [(*leading, 33), (17, 33), (17,)])
    layer = framework.api.nn.W8A8Linear.from_float(float_linear(framework, weight, bias if has_bias else None))
    (y,) = framework.prepare(lambda layer, x: layer(x), {"x": x}, layer=layer)().outputs
    assert_near(y.values, rounded_rows(x.values) @ rounded_rows(weight.values).T + bias.values * has_bias)


def test_a_linear_layer_shares_nothing_with_its_source(eager_framework):
    source = float_linear(eager_framework)
    layer = eager_framework.api.nn.W8A8Linear.from_float(source)
    eager_framework.assign(source.bias, Array(np.zeros(HIDDEN)))
    np.testing.assert_array_equal(eager_framework.to_numpy(layer.bias), BIAS.values)
    assert not list(layer.parameters())


@pytest.mark.parametrize(("bits", "activation_bits"), [(8, None), (4, 8), (4, None)])
def test_one_product(framework, bits, activation_bits):
    experts = Experts.random((3, 20, HIDDEN), 8) if bits == 8 else W1
    layer = framework.api.nn.MoEGemm(experts.packed(framework), activation_bits)
    (y,) = framework.prepare(lambda layer, **tensors: layer(**tensors), INPUTS, layer=layer)().outputs
    x = INPUTS["x"].values if (bits, activation_bits) == (4, None) else rounded_rows(INPUTS["x"].values)
    weights = INPUTS["topk_weights"].values * (IDS >= 0)
    assert_near(y.values, np.einsum("mk,mtnk,mt->mtn", x, experts.dequantized()[IDS], weights))


def test_the_block(framework):
    layer = framework.api.nn.FusedExperts(W1.packed(framework), W2.packed(framework))
    (y,) = framework.prepare(lambda layer, **tensors: layer(*tensors.values()), INPUTS, layer=layer)().outputs
    x, weights = INPUTS["x"].values, INPUTS["topk_weights"].values
    assert_near(y.values, block(x, W1.dequantized(), W2.dequantized(), weights, IDS))


def test_the_block_passes_its_activation_bits_on(eager_framework):
    layer = eager_framework.api.nn.FusedExperts(W1.packed(eager_framework), W2.packed(eager_framework), 8)
    x, weights, ids = map(eager_framework.tensor, INPUTS.values())
    for bits in (8, 16):
        y = eager_framework.api.fused_experts(x, layer.w1.experts, layer.w2.experts, weights, ids, activation_bits=bits)
        assert np.array_equal(*map(eager_framework.to_numpy, (layer(x, weights, ids), y))) == (bits == 8)


def test_an_empty_model_takes_a_saved_state(eager_framework, tmp_path):
    full, empty = model(eager_framework), model(eager_framework, empty=True)
    assert not run(eager_framework, empty).any()
    eager_framework.library.save(full.state_dict(), str(tmp_path / "state"))
    state = eager_framework.library.load(str(tmp_path / "state"))
    (empty.set_state_dict if eager_framework.framework == "paddle" else empty.load_state_dict)(state)
    np.testing.assert_array_equal(run(eager_framework, empty), run(eager_framework, full))


def test_layers_built_from_the_same_experts_load_apart(eager_framework):
    nn, empty = eager_framework.api.nn, eager_framework.api.ExpertWeights.empty(3, HIDDEN, INNER, bits=4)
    loaded, other = nn.MoEGemm(empty), nn.MoEGemm(empty)
    load(eager_framework, loaded, arrays_of(nn.MoEGemm(W2.packed(eager_framework))))
    assert [arrays_of(layer)["scales"].any() for layer in (loaded, other)] == [True, False]


def test_a_released_state_still_loads(eager_framework):
    """The file has the state of `model`, its inputs and its result. It must never be written again."""
    state = dict(np.load(STORED))
    y, *inputs = (state.pop(name) for name in ("y", *INPUTS))
    layers = load(eager_framework, model(eager_framework, empty=True), state)
    assert_near(run(eager_framework, layers, [on_device(eager_framework, array) for array in inputs]), y)


@pytest.mark.filterwarnings("ignore:Skip loading")
@pytest.mark.parametrize(("ins", "outs"), [(4, 4), (4, 6), (4, 1), (1, 4), (1, 1)])
def test_a_float_layer_refuses_the_codes(eager_framework, ins, outs):
    linear = eager_framework.library.nn.Linear(ins, outs)
    quantised, before = eager_framework.api.nn.W8A8Linear.from_float(linear), arrays_of(linear)["weight"]
    state = quantised.state_dict()
    with pytest.raises((RuntimeError, AssertionError), match=r"size mismatch for weight|dtype not match"):
        linear.set_state_dict(state) if eager_framework.framework == "paddle" else linear.load_state_dict(state, False)
    np.testing.assert_array_equal(arrays_of(linear)["weight"], before)
    empty = load(eager_framework, eager_framework.api.nn.W8A8Linear(ins, outs), arrays_of(quantised))
    np.testing.assert_array_equal(arrays_of(empty)["weight"], arrays_of(quantised)["weight"])


def test_float_experts_refuse_the_codes(eager_framework):
    nn, is_paddle = eager_framework.library.nn, eager_framework.framework == "paddle"
    experts, zeros = nn.Layer() if is_paddle else nn.Module(), eager_framework.library.zeros([2, 16, 128])
    experts.register_buffer("weight", zeros)
    state = eager_framework.api.nn.MoEGemm(Experts.random((2, 16, 128), 8).packed(eager_framework)).state_dict()
    with pytest.raises((RuntimeError, AssertionError), match=r"size mismatch for weight|dtype not match"):
        experts.set_state_dict(state) if is_paddle else experts.load_state_dict(state, False)


@pytest.mark.filterwarnings("ignore:Skip loading")
@pytest.mark.parametrize("shape", [(6, 4), (1, 24), (4, 6)], ids=["released", "flat", "paddle's"])
def test_the_weight_loads_as_any_framework_saves_it(eager_framework, shape):
    layer, codes = eager_framework.api.nn.W8A8Linear(4, 6), np.arange(24, dtype=np.int8)
    state = arrays_of(layer) | {"weight": codes.reshape(shape), "scale": np.ones(6, np.float32)}
    y = load(eager_framework, layer, state)(on_device(eager_framework, np.eye(4, dtype=np.float32)).to("cpu"))
    np.testing.assert_allclose(y.numpy().T, codes.reshape(6, 4), rtol=1e-6)
    for wrong in (state | {"weight": codes.reshape(3, 8)}, {"weight": codes.reshape(4, 6)}):
        with pytest.raises(ValueError, match=r"the state's weight must have shape \[6, 4\]"):
            load(eager_framework, layer, wrong)


def test_copies_and_casts_change_nothing(eager_framework):
    layers = model(eager_framework)
    state, y, pickled = arrays_of(layers), run(eager_framework, layers), pickle.dumps(layers)
    assert not re.search(rb"lightop[\w.]*\._", pickled), "a pickle must name nothing private"
    for other in (
        pickle.loads(pickled),
        copy.deepcopy(layers).half(),
        copy.deepcopy(layers).double(),
        eager_framework.place(copy.deepcopy(layers).to(device="cpu", dtype=eager_framework.library.bfloat16)),
    ):
        assert repr(other) == repr(layers)
        assert all(array.dtype == state[name].dtype for name, array in arrays_of(other).items())
        np.testing.assert_array_equal(run(eager_framework, other), y)


@pytest.mark.filterwarnings("ignore:Skip loading")
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scale_dtype": "bfloat16"}, "scale_dtype=bfloat16, got scale_dtype=float16"),  # all shapes agree
        ({"has_g_idx": False}, "has_g_idx=False, got has_g_idx=True"),
        ({"group_size": -1}, "group_size=None, has_g_idx=False, got group_size=32, has_g_idx=True"),
    ],
)
def test_a_state_of_another_form_is_refused(eager_framework, changes, message):
    layers = model(eager_framework, empty=True, **changes)
    with pytest.raises(ValueError, match=rf"lightop\.MoEGemm: the state must have this layer's {message}"):
        load(eager_framework, layers, arrays_of(model(eager_framework)))
    assert not arrays_of(layers)["1.w1.weight"].any()


@pytest.mark.parametrize(("name", "key"), [("W8A8Linear", "0.format"), ("MoEGemm", "1.w2.format")])
def test_a_later_version_is_refused(eager_framework, name, key):
    state = arrays_of(model(eager_framework))
    state[key][0] = 2
    with pytest.raises(ValueError, match=rf"lightop\.{name}: the state must be of version 1 .*newer lightop.*got 2"):
        load(eager_framework, copy.deepcopy(model(eager_framework, empty=True)), state)


def test_a_later_pickle_is_refused(eager_framework):
    layer = eager_framework.api.nn.MoEGemm(W2.packed(eager_framework))
    experts, layer._numbers = layer.experts, (2, *layer._numbers[1:])
    experts._form = experts._form._replace(version=2)
    for later in (layer, experts):
        with pytest.raises(ValueError, match="newer lightop"):
            pickle.loads(pickle.dumps(later))


def test_a_state_that_was_cast_is_refused(eager_framework):
    state = arrays_of(model(eager_framework))
    state["0.scale"] = state["0.scale"].astype(np.float16)
    with pytest.raises(TypeError, match="scale must be float32, got float16"):
        load(eager_framework, model(eager_framework, empty=True), state)


def test_wrong_arguments_are_refused_at_once(eager_framework):
    api, nn = eager_framework.api, eager_framework.api.nn
    w1, w2, wide = (api.ExpertWeights.empty(3, *shape, bits=b) for *shape, b in [(8, 6, 4), (6, 4, 4), (6, 4, 8)])
    x = eager_framework.tensor(INPUTS["x"])
    for error, message, make in [
        (ValueError, "W8A8Linear: in_features must be at least 1, got 0", lambda: nn.W8A8Linear(0, 4)),
        (TypeError, "W8A8Linear: out_features must be an integer, got float", lambda: nn.W8A8Linear(4, 4.0)),
        (TypeError, "linear must be a Linear layer, got Tensor", lambda: nn.W8A8Linear.from_float(x)),
        (ValueError, "W8A8Linear: x must have shape [..., 32], got [5, 64]", lambda: nn.W8A8Linear(32, 4)(x)),
        (TypeError, "W8A8Linear: x must be a tensor, got list", lambda: nn.W8A8Linear(1, 4)([1.0])),
        (TypeError, "MoEGemm: experts must be the ExpertWeights", lambda: nn.MoEGemm(x)),
        (ValueError, "MoEGemm: activation_bits must be 8 or 16, got 4", lambda: nn.MoEGemm(w1, 4)),
        (ValueError, "activation_bits must be 8 for 8-bit weights, got 16", lambda: nn.FusedExperts(w1, wide, 16)),
        (ValueError, "[E, H, I], got [3, 6, 4] and [3, 8, 6]", lambda: nn.FusedExperts(w2, w1)),
        (ValueError, "num_experts must be at least 1, got 0", lambda: api.ExpertWeights.empty(0, 4, 4, bits=4)),
        (
            TypeError,
            "scale_dtype must be float32",
            lambda: api.ExpertWeights.empty(1, 4, 4, bits=4, scale_dtype="int8"),
        ),
    ]:
        with pytest.raises(error, match=re.escape(message)):
            make()
