"""A call that was written for the original Lightop means the same here, or is refused with the keyword to use."""

import pickle

import numpy as np
import pytest

import lightop
from tests.ops.lattice.cases import LOSS_LAYERS
from tests.ops.lattice.ragged import ragged_batch
from tests.oracle.arrays import Array, random_array

PLACED = {"device": "cpu", "dtype": "float32"}
ROWS = {"normalized_shape": 4, "eps": 0.25}
DROPPED_ROWS = {"normalized_shape": 4, "droprate": 0.1, "eps": 0.25, **PLACED}
GROUPS = {"num_groups": 2, "num_channels": 4, "eps": 0.25}
BATCH = {"num_features": 4, "eps": 0.25, "momentum": 0.5, "affine": True, "track_running_stats": True, **PLACED}
MEGATRON = {
    **{"input_in_fp16": False, "input_in_bf16": False, "attn_mask_type": lightop.AttnMaskType.causal},
    **{"scaled_masked_softmax_fusion": True, "mask_func": None, "softmax_in_fp32": True, "scale": 0.5},
}
# The original's arguments in its order: the constructor's, how many of them are taken by position here, and forward's.
SIGNATURES = {
    "LayerNorm": ({**ROWS, "elementwise_affine": True, "bias": False, **PLACED}, 6, "x"),
    "AddLn": (ROWS | PLACED, 4, "X residual"),
    "LnDropout": (DROPPED_ROWS, 5, "X"),
    "LnAddDropout": (DROPPED_ROWS, 5, "X residual"),
    "LnAddDropoutBias": (DROPPED_ROWS, 5, "X residual bias"),
    "LnDropPath": ({"cols": 4, "drop_prob": 0.1, "eps": 0.25, "scale_by_keep": False, **PLACED}, 6, "x"),
    "RMSNorm": (ROWS | PLACED, 2, "x"),
    "RMSNormTorch": ({"dim": 4, "eps": 0.25, "elementwise_affine": False}, 3, "hidden_states"),
    "RMSNormAdd": ({**ROWS, **PLACED, "inplace": False}, 5, "X residual"),
    "RMSNormDropout": (DROPPED_ROWS, 5, "inputA"),
    "RMSNormAddDropout": (DROPPED_ROWS, 5, "X residual"),
    "RMSNormAddDropoutBias": (DROPPED_ROWS, 5, "X residual bias"),
    "GroupNorm": (GROUPS | PLACED, 3, "x"),
    "GNSilu": (GROUPS | PLACED, 3, "x"),
    "CeluGN": ({**GROUPS, "alpha": 0.5, **PLACED}, 6, "x"),
    "FuseBatchNormRelu2d": (BATCH | {"actmode": 1}, 8, "input"),
    "FuseBatchNormAct2d": (BATCH | {"actmode": 2}, 8, "input"),
    "DropPath": ({"drop_prob": 0.1, "scale_by_keep": False}, 2, "x"),
    "AddDropout": ({"rate": 0.1}, 1, "inputA inputB"),
    "ReluDropout": ({"use_relu": True, "droprate": 0.1}, 2, "input_x"),
    "FuseBiasDropoutAdd": ({"droprate": 0.1}, 1, "input bias residual"),
    "FuseBiasGelu": ({}, 0, "input bias"),
    "FuseBiasSwiGLU": ({}, 0, "input bias"),
    "FuseSoftmax": ({"dim": 1, "half_to_float": False}, 0, "input"),
    "FuseLogSoftmax": ({"dim": 1, "half_to_float": False}, 0, "input"),
    "FusedScaleMaskSoftmax": (MEGATRON, 7, "input mask"),
    "FusedScaleMaskSoftmaxDropout": (MEGATRON | {"p": 0.1}, 8, "input mask"),
}
X, RESIDUAL = (random_array(np.random.default_rng(seed), (2, 4, 4, 4)) for seed in range(2))


def rms_normalised(values, eps=1e-5):
    return values / np.sqrt((values**2).mean(-1, keepdims=True) + eps)


@pytest.mark.cpu
@pytest.mark.parametrize("name", SIGNATURES)
def test_keywords_and_positions(pytorch, name):
    torch, (options, by_position, inputs) = pytorch.library, SIGNATURES[name]
    options = {key: torch.float32 if key == "dtype" else value for key, value in options.items()}
    values, layer_class = list(options.values()), getattr(lightop, name)
    by_keyword = layer_class(**options).eval()
    mixed = layer_class(*values[:by_position], **dict(list(options.items())[by_position:])).eval()
    assert repr(mixed) == repr(by_keyword)
    torch.manual_seed(0)
    tensors = {key: torch.randn(4 if key == "bias" else X.shape) for key in inputs.split()}
    tensors |= {"mask": tensors["mask"] > 1} if "mask" in tensors else {}
    assert torch.equal(by_keyword(**tensors), mixed(*tensors.values()))
    if by_position < len(values):
        with pytest.raises(TypeError, match=f"as {list(options)[by_position]}= if the call was written for the orig"):
            layer_class(*values)


@pytest.mark.parametrize(
    ("name", "arguments", "there", "here"),
    [
        ("RNNTLoss", (0, -1.0, "mean", True), "check_lengths", "fastemit_lambda"),
        ("CTCLoss", (0, -1, "mean", True, True), "check_lengths", "zero_infinity"),
        ("LayerNorm", (4, 1e-5, "cpu"), "device", "elementwise_affine"),
        ("RMSNorm", (4, 1e-5, None), "device", "elementwise_affine"),
        ("RMSNormTorch", (4, 1e-5, 0), "device", "elementwise_affine"),
        ("GNSilu", (2, 4, 1e-5, None), "device", "affine"),
        ("FuseSoftmax", (1,), "dim", "half_to_float"),
    ],
)
def test_a_position_with_two_meanings_is_refused(eager_framework, name, arguments, there, here):
    with pytest.raises(TypeError, match=rf"lightop\.{name}: .* by keyword: as {there}= .* or else as {here}="):
        getattr(eager_framework.api.nn, name)(*arguments)


@pytest.mark.cpu
@pytest.mark.parametrize("name", ["LayerNorm", "AddLn", "RMSNormAdd", "LnDropout", "GroupNorm", "CeluGN"])
def test_device_and_dtype_on_every_framework(eager_framework, name):
    sizes, half = (2, 4) if name in ("GroupNorm", "CeluGN") else (4,), eager_framework.library.float16
    assert getattr(eager_framework.api.nn, name)(*sizes, device="cpu", dtype=half).weight.dtype == half


@pytest.mark.cpu
@pytest.mark.parametrize("name", LOSS_LAYERS)
@pytest.mark.parametrize("as_lists", [False, True])
def test_check_lengths_refuses_needless_padding_and_changes_no_value(eager_framework, name, as_lists):
    plain, checking = (getattr(eager_framework.api.nn, name)(check_lengths=flag) for flag in (False, True))

    def inputs(batch):
        tensors = batch.on(eager_framework)
        return [tensors[0], *(array.tolist() for array in batch[1:])] if as_lists else tensors

    batch = ragged_batch(LOSS_LAYERS[name])
    assert checking(*inputs(batch)).item() == plain(*inputs(batch)).item()
    for field in ("logit_lengths", "target_lengths"):
        lengths = getattr(batch, field)
        short = batch._replace(**{field: np.minimum(lengths, lengths.max() - 1)})
        assert np.isfinite(plain(*inputs(short)).item())
        with pytest.raises(ValueError, match=f"the longest of {field} must be the padded length, {lengths.max()}"):
            checking(*inputs(short))


def test_the_enums(eager_framework):
    nn = eager_framework.api.nn
    for enum, members in [(nn.AttnMaskType, {"padding": 1, "causal": 2}), (nn.fuseactmode, {"relu": 1, "silu": 2})]:
        assert {member.name: member.value for member in enum} == members
        assert getattr(lightop, enum.__name__) is enum
        assert f"lightop\n{enum.__name__}\n".encode() in pickle.dumps(enum(2), protocol=0)
    assert [nn.FuseBatchNormAct2d(4, actmode=mode).act for mode in (1, 2, nn.fuseactmode.silu)] == [
        "relu",
        *2 * ["silu"],
    ]
    for name, options, message in [
        ("FuseBatchNormAct2d", {"actmode": 3}, "actmode must be a fuseactmode"),
        ("FuseBatchNormAct2d", {"actmode": 2, "act": "relu"}, "must agree"),
        ("FuseBatchNormRelu2d", {"actmode": 2}, "Use FuseBatchNormAct2d"),
    ]:
        with pytest.raises(ValueError, match=message):
            getattr(nn, name)(4, **options)


@pytest.mark.parametrize("shape", [(4,), (4, 4)])
def test_rms_norm_torch_normalises_the_last_axis_into_the_weights_dtype(framework, shape):
    layer = framework.place(framework.api.nn.RMSNormTorch(shape))
    weight = random_array(np.random.default_rng(2), shape)
    framework.assign(layer.weight, Array(weight.values.reshape(tuple(layer.weight.shape))))
    x = Array(np.float64(np.float16(X.values)), "float16")
    (y,) = framework.prepare(lambda layer, x: layer(x), {"x": x}, layer=layer)().outputs
    assert y.dtype == "float32"
    np.testing.assert_allclose(y.values, rms_normalised(x.values) * weight.values, rtol=1e-5)


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_inplace_overwrites_the_input_in_evaluation_alone(eager_framework, mode):
    layer = eager_framework.place(eager_framework.api.nn.RMSNormAdd(4, inplace=True))
    getattr(layer, mode)()
    x, residual = map(eager_framework.tensor, (X, RESIDUAL))
    y, want = layer(x, residual), rms_normalised(X.values + RESIDUAL.values)
    for tensor, values in [(y, want), (x, want if mode == "eval" else X.values), (residual, RESIDUAL.values)]:
        np.testing.assert_allclose(eager_framework.to_numpy(tensor), values, rtol=1e-5)


@pytest.mark.parametrize("use_relu", [False, True])
def test_relu_dropout(framework, use_relu):
    framework.seed(0)
    layer, x = framework.api.nn.ReluDropout(use_relu, 0.25), Array(np.tile([[3.0], [-3.0]], 8192))
    want = np.maximum(x.values, 0) if use_relu else x.values
    (y,) = framework.prepare(lambda layer, x: layer(x), {"x": x}, layer=layer)().outputs
    np.testing.assert_allclose(y.values, want * (y.values != 0) / 0.75, rtol=1e-6)
    assert (y.values[0] != 0).mean() == pytest.approx(0.75, abs=0.015)
    layer.eval()
    (y,) = framework.prepare(lambda layer, x: layer(x), {"x": x}, layer=layer)().outputs
    np.testing.assert_array_equal(y.values, want)
