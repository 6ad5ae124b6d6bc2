"""linears, mlp, gated_mlp and fused_experts on float weights: their cases. A shape is x's, or a Block."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

from lightop._ops.elementwise.activation import MlpAct
from lightop._ops.mlp.declarations import LINEARS
from tests.ops.common import NOT_FINITE, act_param_of
from tests.ops.mlp import oracle
from tests.oracle.arrays import Array, random_array
from tests.oracle.spec import Spec

FORCING = "lightop._ops.mlp.verdicts.runs_as_op"
LAYOUTS = ("out_in", "in_out")
GPT_OSS = {"act": "quick_gelu", "limit": 1.5, "up_offset": 1.0, "interleaved": True, "weight_layout": "in_out"}


class Block(NamedTuple):
    x: tuple
    inner: int
    outer: int | None = None  # x's width, by default
    experts: int = 5
    top_k: int = 2


def _block(shape):
    """A width that is a multiple of 8 gets an inner width like it, and so Hopper's kernel."""
    block = shape if isinstance(shape, Block) else Block(shape, 13 if shape[-1] % 8 else 24)
    return block._replace(outer=block.x[-1]) if block.outer is None else block


def _stored(shape, options):
    return shape if options["weight_layout"] == "out_in" else (*shape[:-2], shape[-1], shape[-2])


def _mlp_shapes(shape, options):
    x, inner, outer, *_ = _block(shape)
    first, second = _stored((inner, x[-1]), options), _stored((outer, inner), options)
    return {"x": x, "w1": first, "b1": (inner,), "w2": second, "b2": (outer,)}


def _gated_shapes(shape, options):
    shapes = _mlp_shapes(shape, options)
    return {"x": shapes["x"], "gate": shapes["w1"], "up": shapes["w1"], "down": shapes["w2"]}


def _expert_shapes(shape, options):
    x, inner, outer, experts, top_k = _block(shape)
    first, second = _stored((experts, 2 * inner, x[-1]), options), _stored((experts, outer, inner), options)
    slots, biases = (x[0], top_k), {"b1": (experts, 2 * inner), "b2": (experts, outer)}
    return {"x": x, "w1": first, "w2": second, "topk_weights": slots, "topk_ids": slots, **biases}


def _skewed_ids(rng, shape, experts):
    """Some slots have no expert, the second expert has no slot, and a token may name an expert twice."""
    choices = np.array([-1, *(expert for expert in range(experts) if expert != 1)])
    odds = np.append(0.3, 1 / np.arange(1, len(choices)))
    return rng.choice(choices, shape, p=odds / odds.sum()).astype(np.float64)


class _BlockSpec(Spec):
    def draw(self, rng, shape, options, dtype_of, without):
        """A weight keeps the size of its input, so that float16 does not overflow."""

        def tensor(name, own):
            if name == "topk_ids":
                return Array(_skewed_ids(rng, own, _block(shape).experts), "int32" if own[0] % 2 else "int64")
            if name not in ("w1", "w2", "w3", "gate", "up", "down"):
                return random_array(rng, own, dtype_of(name))
            depth = own[-1 if options["weight_layout"] == "out_in" else -2]
            return Array.of(random_array(rng, own).values / math.sqrt(max(depth, 1)), dtype_of(name))

        shapes = self.tensor_shapes(shape, options)
        return {name: tensor(name, own) for name, own in shapes.items() if name not in without}


def _lower(case):
    options = case.options | {"act": MlpAct[case.options["act"]].value, "act_param": act_param_of(case.options)}
    name = "float_experts" if case.spec.name == "fused_experts" else case.spec.name
    suffix = "_in_out" if options.pop("weight_layout") == "in_out" else ""
    return name + suffix, {key: value for key, value in options.items() if value is not None}


_WIDTHS = st.integers(1, 40) | st.sampled_from([8, 16, 64, 72, 136, 264])
_SAMPLES = st.lists(st.integers(0, 6), max_size=3)

# Hopper's tiles are 128 by 256, or 128 by 128 with a gate, and 64 deep. The CPU's are 192 by 128, and 128 deep.
MLP = _BlockSpec(
    name="mlp",
    reference=oracle.mlp,
    cpu_kernel_reference=oracle.mlp_on_cpu,
    tensor_shapes=_mlp_shapes,
    shapes=(
        *((3, 5, 40), Block((4, 1), 1), Block((7, 3), 5, 2), (19,), (2, 3, 2, 2, 17)),
        *(Block((200, 72), 264, 136), Block((33, 131), 8, 259), Block((5, 16), 1031, 8)),
    ),
    empty_shapes=((0, 8), Block((3, 0), 8, 8), (2, 0, 5), Block((3, 8), 0), Block((3, 8), 8, 0)),
    large_shapes={
        "cpu": (Block((5001, 3), 8), Block((400, 264), 136)),
        # Long and shallow; more tiles than multiprocessors; few tiles that are deep, which are cut along their depth.
        "cuda": (Block((140_001, 8), 16), Block((4300, 72), 1160, 264), Block((264, 2056), 4104, 136)),
        "emulated": (Block((70, 40), 264, 24),),
    },
    shape_strategy=st.builds(lambda rows, width, *others: Block((*rows, width), *others), _SAMPLES, *[_WIDTHS] * 3),
    optional=("b1", "b2"),
    own_extents=("w1", "w2"),
    options={"act": "gelu", "weight_layout": "out_in"},
    variants=(
        {"act": "softcap", "act_param": 1.5},
        *({"act": act.name} for act in MlpAct if act.name != "softcap"),
    ),
    forms=tuple({"weight_layout": layout} for layout in LAYOUTS),
    activations_kept=1 + 24 / 136,  # x and the pre-activations
    gpu_dtypes=("bfloat16", "float16"),
    forcing=FORCING,
    lower=_lower,
)
GATED = replace(
    MLP,
    name="gated_mlp",
    reference=oracle.gated_mlp,
    cpu_kernel_reference=oracle.gated_mlp_on_cpu,
    tensor_shapes=_gated_shapes,
    optional=(),
    own_extents=("gate", "down"),
    options=MLP.options | {"act": "silu"},
    activations_kept=1 + 48 / 136 + 0.05,  # and the weights
)


def _linears(count, name):
    """The layers' widths are a Block's inner one, its outer one, and their sum."""
    places = range(1, count + 1)

    def shapes(shape, options):
        x, inner, outer, *_ = _block(shape)
        layers = zip(places, (inner, outer, inner + outer), strict=False)
        pairs = [{f"w{at}": _stored((width, x[-1]), options), f"b{at}": (width,)} for at, width in layers]
        return {"x": x} | {name: own for pair in pairs for name, own in pair.items()}

    return replace(
        MLP,
        name=name,
        called="linears",
        reference=oracle.linears,
        cpu_kernel_reference=oracle.linears_on_cpu,
        tensor_shapes=shapes,
        optional=tuple(f"b{at}" for at in places),
        own_extents=tuple(f"w{at}" for at in places),
        options={"weight_layout": "out_in"},
        variants=(),
        activations_kept=1 + sum((24, 136, 160)[:count]) / 1360 - 1e-9,  # x and the weights
        lower=lambda case: (name + "_in_out" * (case.options["weight_layout"] == "in_out"), {}),
    )


def _meet_checks(drawer, known):
    known["gate_and_up"] = (2 * known["inner"][0],)


EXPERTS = replace(
    MLP,
    name="fused_experts",
    reference=oracle.fused_experts,
    cpu_kernel_reference=oracle.fused_experts_on_cpu,
    tensor_shapes=_expert_shapes,
    shapes=(
        *((15, 40), Block((4, 1), 1), Block((7, 3), 5, 2, 1, 1), Block((1, 16), 8, 8, 300, 7)),
        *(Block((150, 72), 136, 24, 3, 3), Block((33, 131), 8, 259), Block((9, 16), 1031, 8, 3)),
    ),
    empty_shapes=(
        *((0, 8), Block((3, 0), 8, 8), Block((3, 8), 0), Block((3, 8), 8, 0)),
        *(Block((3, 8), 8, 8, 0), Block((3, 8), 8, 8, 2, 0)),
    ),
    large_shapes={
        "cpu": (Block((3001, 3), 8), Block((300, 136), 72)),
        "cuda": (Block((70_001, 8), 8), Block((1500, 136), 264, 264, 6, 3), Block((900, 16), 8, 16, 300, 8)),
        "emulated": (Block((300, 8), 8, 8, 7, 3), Block((20, 24), 264, 8, 3)),
    },
    shape_strategy=st.builds(
        lambda tokens, width, *others: Block((tokens, width), *others),
        *(st.integers(0, 70), _WIDTHS, _WIDTHS, _WIDTHS, st.integers(1, 6), st.integers(1, 4)),
    ),
    shape_like=lambda shape: (math.prod(shape[:-1]), shape[-1]),
    constants={"topk_ids": None},
    own_extents=("w1", "w2", "topk_weights"),
    options=GATED.options,
    variants=(
        *({"act": "gelu_tanh"}, {"act": "leaky_relu", "act_param": 0.25}, {"limit": 0.75}, {"up_offset": -0.5}),
        *({"interleaved": True}, GPT_OSS),
    ),
    forms=({}, GPT_OSS),
    bad_options={"limit": (-1.5, *NOT_FINITE), "up_offset": NOT_FINITE},
    activations_kept=1 + 96 / 136 + 0.3,  # x, the pre-activations, and the parameters
    split_axes=None,
    meet_checks=_meet_checks,
)
SPECS = MLP, GATED, EXPERTS, *(_linears(*each) for each in enumerate(LINEARS, 1))
