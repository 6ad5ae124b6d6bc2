"""Each op's layer against its oracle."""

import copy
import enum
import pickle
from dataclasses import replace

import numpy as np
import pytest

from lightop._ops import FUNCTIONS, LAYERS
from tests.ops import ALL_SPECS
from tests.ops.layers import case_and_layer, each_layer, make_layer
from tests.oracle.arrays import Array
from tests.oracle.comparison import assert_matches, expected


def test_every_layer_has_a_spec():
    in_test_original_lightop = {"RMSNormTorch", "ReluDropout", "AttnMaskType", "fuseactmode"}
    assert {layer.name for spec in ALL_SPECS for layer in spec.layers} == LAYERS.keys() - in_test_original_lightop


def test_each_framework_exports_every_function_and_layer(eager_framework):
    assert set(eager_framework.api.functional.__all__) == set(FUNCTIONS)
    assert set(eager_framework.api.nn.__all__) == set(LAYERS)


@each_layer()
def test_evaluation(framework, spec, layer_spec):
    case, layer = case_and_layer(framework, spec, layer_spec)
    arrays = {name: case.tensors[name] for name in layer_spec.inputs}
    wanted = tuple(name for name in case.wanted if name in arrays)
    result = framework.prepare(lambda layer, **t: layer(*t.values()), arrays, case.grads, wanted, layer)()
    assert_matches(result, expected(replace(case, wanted=wanted), device=framework.device))


@each_layer(lambda layer: layer.drop_rate)
def test_training_drops_at_the_given_rate(framework, spec, layer_spec):
    framework.seed(0)
    (tensors, read_mask), layer = spec.mask_probe(), make_layer(framework, layer_spec)
    result = framework.prepare(lambda layer, **t: layer(*t.values()), tensors, layer=layer)()
    assert read_mask(result.outputs).mean() == pytest.approx(1 - layer_spec.drop_rate, abs=0.015)


@each_layer()
def test_copies(eager_framework, spec, layer_spec):
    layer = make_layer(eager_framework, layer_spec)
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
