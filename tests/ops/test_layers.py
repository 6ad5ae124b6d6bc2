"""Each op's layer against its oracle. Row norms, losses, the convolution and quantised ops have their own files."""

import copy
import enum
import pickle
from dataclasses import replace

import numpy as np
import pytest

import lightop
from tests.ops import SPECS
from tests.ops.layers import LAYERS, LOSS_LAYERS, ORIGINAL_NAMES, QUANTISED_FUNCTIONS, QUANTISED_LAYERS, ROW_NORM_LAYERS
from tests.oracle.arrays import Array
from tests.oracle.comparison import assert_matches, expected

each_layer = pytest.mark.parametrize("layer_spec", LAYERS.values(), ids=str)


def test_every_op_has_a_function_and_a_layer(eager_framework):
    wrapped = {*ROW_NORM_LAYERS.values(), *(layer.op for layer in LAYERS.values())}
    functions = {*SPECS, *LOSS_LAYERS.values(), "conv2d_bias_act", *QUANTISED_FUNCTIONS}
    functions |= {"permute", "einsum", "attention", "fused_self_attention"}
    assert set(eager_framework.api.functional.__all__) == functions
    assert set(SPECS) == wrapped
    layers = {*ROW_NORM_LAYERS, *LAYERS, *LOSS_LAYERS, "Conv2dBiasAct", *QUANTISED_LAYERS, *ORIGINAL_NAMES}
    assert set(eager_framework.api.nn.__all__) == layers == set(lightop._ops.LAYERS)


@each_layer
def test_evaluation(framework, layer_spec):
    case, layer = layer_spec.case_and_layer(framework)
    layer.eval()
    arrays = {name: case.tensors[name] for name in layer_spec.inputs}
    wanted = tuple(name for name in case.wanted if name in arrays)
    result = framework.prepare(lambda layer, **t: layer(*t.values()), arrays, case.grads, wanted, layer)()
    assert_matches(result, expected(replace(case, wanted=wanted)))


@pytest.mark.parametrize("layer_spec", [layer for layer in LAYERS.values() if "Drop" in layer.name], ids=str)
def test_training_drops_at_the_given_rate(framework, layer_spec):
    framework.seed(0)
    tensors, read_mask = SPECS[layer_spec.op].mask_probe()
    result = framework.prepare(lambda layer, **t: layer(*t.values()), tensors, layer=layer_spec.make(framework))()
    assert read_mask(result.outputs).mean() == pytest.approx(0.75, abs=0.015)


@each_layer
def test_copies(eager_framework, layer_spec):
    layer = layer_spec.make(eager_framework)
    assert repr(copy.deepcopy(layer)) == repr(layer)
    assert repr(layer).startswith(layer_spec.name)
    assert f"lightop.{eager_framework.framework}.nn\n{layer_spec}\n".encode() in pickle.dumps(type(layer), protocol=0)


def test_megatrons_enum_names_the_mask(eager_framework):
    mask_type = enum.Enum("AttnMaskType", ["padding", "causal"])
    x = eager_framework.tensor(Array(np.zeros((1, 1, 2, 2)), "float16"))
    for member, first_row in [(mask_type.padding, [0.5, 0.5]), (mask_type.causal, [1, 0])]:
        y = eager_framework.array(
            eager_framework.api.nn.FusedScaleMaskSoftmax(True, False, member, True, None, True, None)(x, None)
        )
        assert (y.dtype, y.values[0, 0, 0].tolist()) == ("float16", first_row)


@pytest.mark.parametrize(
    ("name", "arguments", "options", "message"),
    [
        ("DropPath", (1.5,), {}, "drop_prob must be between 0 and 1, got 1.5"),
        ("AddDropout", (-1,), {}, "rate must be between 0 and 1, got -1"),
        ("FuseBiasDropoutAdd", (2,), {}, "droprate must be between 0 and 1, got 2"),
        ("FuseBiasGelu", ("erf",), {}, "approximate must be one of none, tanh, got 'erf'"),
        ("FusedScaleMaskSoftmax", (True, False, "upper", True, None, True, None), {}, "attn_mask_type must be one of"),
        ("FusedScaleMaskSoftmax", (True, True, "causal", True, None, True, None), {}, "at most one of input_in_fp16"),
        ("FuseBatchNormAct2d", (4,), {"act": "swish"}, "act must be one of identity, relu"),
    ],
)
def test_a_wrong_option_is_refused_at_once(eager_framework, name, arguments, options, message):
    with pytest.raises(ValueError, match=rf"lightop\.{name}: {message}"):
        getattr(eager_framework.api.nn, name)(*arguments, **options)
