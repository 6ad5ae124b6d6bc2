"""The pieces that the ops' formulas are made of."""

import math

import numpy as np


def dropout(x, mask, p, training, mask_shape=None, rescale=True):
    if not training or p == 0:
        return x
    return x * (mask(mask_shape or x.shape) / (1 - p if rescale and p < 1 else 1))


def droppath(x, mask, p, training, scale_by_keep):
    return dropout(x, mask, p, training, (x.shape[0], *[1] * (len(x.shape) - 1)), scale_by_keep)


def normalised(x, axes, eps):
    deviation = x - x.mean(*axes)
    return deviation * ((deviation * deviation).mean(*axes) + eps) ** -0.5


def _above_zero(x):
    return x.clip(0, np.inf)


def _up_to_zero(x):
    return x.clip(-np.inf, 0, closed=True)


def celu(x, alpha):
    return _above_zero(x) + (_up_to_zero(x) * (1 / alpha)).apply("expm1") * alpha


_ACTIVATIONS = {
    "identity": lambda x, a: x,
    "relu": lambda x, a: _above_zero(x),
    "relu6": lambda x, a: x.clip(0, 6),
    "clipped_relu": lambda x, a: x.clip(0, a),
    "leaky_relu": lambda x, a: _above_zero(x) + _up_to_zero(x) * a,
    "softrelu": lambda x, a: x.apply("softplus"),
    "abs": lambda x, a: _above_zero(x) - x.clip(-np.inf, 0),
    "power": lambda x, a: x**a,
    "sigmoid": lambda x, a: x.apply("sigmoid"),
    "tanh": lambda x, a: x.apply("tanh"),
    "silu": lambda x, a: x * x.apply("sigmoid"),
    "gelu": lambda x, a: x * ((x * 0.5**0.5).apply("erf") + 1) * 0.5,
    "gelu_tanh": lambda x, a: x * (((x + x**3 * 0.044715) * math.sqrt(2 / math.pi)).apply("tanh") + 1) * 0.5,
    "hardswish": lambda x, a: x * (x + 3).clip(0, 6) * (1 / 6),
    "squared_relu": lambda x, a: _above_zero(x) * _above_zero(x),
    "quick_gelu": lambda x, a: x * (x * 1.702).apply("sigmoid"),
    "mish": lambda x, a: x * x.apply("softplus").apply("tanh"),
    "elu": lambda x, a: _above_zero(x) + _up_to_zero(x).apply("expm1") * a,
    "softcap": lambda x, a: (x * (1 / a)).apply("tanh") * a,
    "hardsigmoid": lambda x, a: (x * a + 0.5).clip(0, 1),
}


def activation(x, name, parameter=None):
    return _ACTIVATIONS[name](x, parameter)
