"""Builds the layers that the specs describe."""

import pytest

from tests.ops import SPECS

# Paddle's names for a batch norm's state.
_ALIASES = {"running_mean": "_mean", "running_var": "_variance"}


def each_layer(is_chosen=lambda layer: True):
    pairs = [(spec, layer) for spec in SPECS.values() for layer in spec.layers if layer.inputs and is_chosen(layer)]
    return pytest.mark.parametrize(("spec", "layer_spec"), pairs, ids=[layer.name for _, layer in pairs])


def make_layer(driver, layer_spec):
    return driver.place(getattr(driver.api.nn, layer_spec.name)(*layer_spec.arguments, **layer_spec.keywords))


def case_and_layer(driver, spec, layer_spec):
    """A layer in evaluation, which holds the case's state."""
    without = [name for name in spec.optional if name not in (*layer_spec.inputs, *layer_spec.state)]
    options = layer_spec.options | ({"training": False} if "training" in spec.option_names else {})
    case, layer = spec.case(layer_spec.shape, without=without, **options), make_layer(driver, layer_spec)
    for name in layer_spec.state:
        driver.assign(getattr(layer, name if hasattr(layer, name) else _ALIASES[name]), case.tensors[name])
    layer.eval()
    return case, layer
