"""Cases that several families share."""

from hypothesis import strategies as st

# 1 / (1 - p) is exact at this p; see random_array.
DROPOUT_OPTIONS = {"p": 0.2, "seed": 7}
DROPOUT_VARIANTS = ({"p": 0.0}, {"p": 1.0}, {"p": 0.75}, {"training": False}, {"seed": 2**64 - 1}, {"seed": -(2**40)})

# In the order of lightop.h, with a parameter for those that need one.
ACTIVATIONS = {
    **{"identity": None, "relu": None, "relu6": None, "clipped_relu": 1.25, "leaky_relu": None, "softrelu": None},
    **{"abs": None, "power": 2.0, "sigmoid": None, "tanh": None, "silu": None, "gelu": None, "gelu_tanh": None},
    **{"hardswish": None, "hardsigmoid": None},
}
DEFAULT_PARAMETERS = {"leaky_relu": 0.01, "hardsigmoid": 1 / 6}


def act_param_of(options):
    given = options.get("act_param")
    return DEFAULT_PARAMETERS.get(options.get("act"), 0.0) if given is None else given


def row_shapes(min_rank):
    leading = st.lists(st.integers(0, 6), min_size=min_rank - 1, max_size=3)
    width = st.integers(1, 70) | st.builds(lambda n, d: 64 * n + d, st.integers(1, 40), st.integers(-1, 1))
    return st.builds(lambda rows, width: (*rows, width), leading, width)
