"""Cases that several families share."""

from math import inf, nan

# 1 / (1 - p) is exact at this p; see random_array.
DROPOUT_OPTIONS = {"p": 0.2, "seed": 7}
DROPOUT_VARIANTS = ({"p": 0.0}, {"p": 1.0}, {"p": 0.75}, {"training": False}, {"seed": 2**64 - 1}, {"seed": -(2**40)})
BAD_SHARES, BAD_EPSILONS, NOT_FINITE = (-0.1, 1.5, nan), (-1e-5, nan, inf), (inf, nan)

# In the order of lightop.h, with a parameter for those that need one.
ACTIVATIONS = {
    **{"identity": None, "relu": None, "relu6": None, "clipped_relu": 1.25, "leaky_relu": None, "softrelu": None},
    **{"abs": None, "power": 2.0, "sigmoid": None, "tanh": None, "silu": None, "gelu": None, "gelu_tanh": None},
    **{"hardswish": None, "hardsigmoid": None},
}
DEFAULT_PARAMETERS = {"leaky_relu": 0.01, "hardsigmoid": 1 / 6, "elu": 1.0}


def act_param_of(options):
    given = options.get("act_param")
    return DEFAULT_PARAMETERS.get(options.get("act"), 0.0) if given is None else given
