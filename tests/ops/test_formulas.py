"""Every public op has a formula in the framework's own operators, and it gives the op's results and gradients."""

import functools
import inspect

import numpy as np
import pytest

from lightop._ops import FORMULAS, FUNCTIONS
from lightop._ops.activation import PARAMETER_DEFAULTS, Act
from lightop._ops.elementwise.activation import MlpAct
from lightop._tools.bench.contests import eager, ours
from lightop._tools.bench.host import make_host
from lightop._tools.bench.trial import Trial, largest_error

EXAMPLES = {f"{name} {each.variant}".strip(): (f, each) for name, f in FORMULAS.items() for each in f.examples}
each_example = pytest.mark.parametrize("name", EXAMPLES)
DROPOUT = {"p": 0.3, "seed": -5}
LIMIT = 2e-5
# The frameworks' lattices are in float32 log-probabilities, which lose more.
LIMITS = {"loss_ctc": 2e-4, "loss_rnnt": 2e-4}


@pytest.fixture
def host(eager_framework):
    host = make_host(eager_framework.framework, eager_framework.device)
    host.seed(0)
    if host.framework != "torch":
        yield host
        return
    with host.library.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield host


def trial_of(host, name):
    formula, example = EXAMPLES[name]
    return Trial(host, formula, example, example.checked, "float32")


def assert_agrees(trial, changes, limit=None):
    """With the framework's fused operators, and in elementary ones."""
    limit = limit or trial.example.tolerance or LIMITS.get(trial.formula.name, LIMIT)

    def results(function):
        arguments = trial.arguments(**changes)
        outputs, gradients = trial.results(trial.bound(function, arguments), arguments)
        return outputs + gradients

    wanted = results(trial.formula.function)
    for formula in (trial.formula, functools.partial(trial.formula.on, trial.stock.composed)):
        got = results(formula)
        assert [tensor.dtype for tensor in got] == [tensor.dtype for tensor in wanted]
        assert largest_error(trial.host, got, wanted) <= limit


def test_every_public_op_has_a_formula_with_its_signature_and_an_example_to_time():
    ops = {name: each for name, each in FUNCTIONS.items() if inspect.isfunction(each) and name != "pack_experts"}
    assert {name: formula.function for name, formula in FORMULAS.items()} == ops
    for name, formula in FORMULAS.items():
        assert inspect.signature(formula) == inspect.signature(ops[name])
        assert formula.timed_example.takes(formula.timed_example.timed)


@each_example
def test_with_a_seed(host, name):
    assert_agrees(trial_of(host, name), DROPOUT)


@each_example
def test_with_nothing_optional_and_nothing_dropped(host, name):
    trial = trial_of(host, name)
    parameters = inspect.signature(trial.formula).parameters.values()
    absent = {each.name: None for each in parameters if each.default is None}
    assert_agrees(trial, absent | {"p": 0.5, "training": False})


@pytest.mark.parametrize("name", [name for name, (formula, _) in EXAMPLES.items() if formula.results])
def test_mixed_dtypes(host, name):
    """The first tensor is the narrow one, unless the op wants others to be like it."""
    trial = trial_of(host, name)
    given, float16 = trial.arguments(), host.library.float16
    narrow = [each for each in ("x", "gate", "q", "k", "v", "qkv") if each in given]
    changes = {each: host.leaf(host.stock.cast(given[each].detach(), float16)) for each in narrow}
    assert_agrees(trial, changes | DROPOUT | {"return_sum": True}, limit=4 * 2.0**-11)


@each_example
def test_the_peer_computes_the_same(host, name):
    trial = trial_of(host, name)
    (own, own_gradients), (peers, peers_gradients) = (
        trial.results(contender(trial, arguments), arguments)
        for contender in (ours, eager)
        for arguments in [trial.arguments(p=0.0)]
    )
    limit = trial.example.tolerance or LIMITS.get(name, LIMIT)
    assert largest_error(host, peers + peers_gradients, own + own_gradients) <= limit


@pytest.mark.parametrize("op", ["add_dropout", "droppath"])
def test_without_a_seed_the_framework_draws_the_mask(host, op):
    ones = host.random((4000, 2), host.library.float32) * 0 + 1
    tensors = [ones] if op == "droppath" else [ones, ones * 0]
    values = host.api._backend.tensors.to_numpy(FORMULAS[op](*tensors, p=0.25))
    np.testing.assert_allclose(np.unique(values), [0, 1 / 0.75], rtol=1e-6)
    assert abs((values == 0).mean() - 0.25) < 0.03
    assert (values[:, 0] == values[:, 1]).all() == (op == "droppath")


def integers(trial, values, dtype=np.int32):
    return trial.host.from_numpy(np.array(values, dtype))


def mask(trial, shape, hidden_rows=()):
    values = np.random.default_rng(1).random(shape) < 0.3
    values[..., hidden_rows, :] = True
    return trial.host.from_numpy(values)


def experts(trial, bits, outs, ins, scale_dtype="float32", groups=1, shuffled=False):
    """Four of them, in groups of 64 if there are several."""
    generator, host = np.random.default_rng(2), trial.host
    values = integers(trial, generator.integers(-(2 ** (bits - 1)), 2 ** (bits - 1), (4, outs, ins)), np.int8)
    scale = host.from_numpy(generator.uniform(0.1, 0.2, (4, outs, groups)).astype(np.float32) / 2**bits)
    options = {"zero_point": integers(trial, generator.integers(-8, 9, (4, outs, groups)))} if bits == 4 else {}
    options |= {"group_size": 64} if groups > 1 else {}
    if shuffled:
        options["g_idx"] = integers(trial, [generator.permutation(ins) // 64 for _ in range(4)])
    return host.api.pack_experts(
        values, host.stock.cast(scale, getattr(host.library, scale_dtype)), bits=bits, **options
    )


def routing(trial):
    """Some slots have no expert, and the last expert has none."""
    return {"topk_ids": trial.integers((40, 3), -1, 3), "topk_weights": trial.constant((40, 3))}


def channels_last(trial):
    return {"x": trial.normal((3, 5, 64)), "data_format": "NHWC", "eps": 0.1}


def ragged(trial):
    return {"logit_lengths": integers(trial, [8, 5, 1]), "target_lengths": integers(trial, [3, 2, 0])}


def fixed(**options):
    return lambda trial: options


def activation(act):
    return fixed(act=act, act_param=2.0 if act in PARAMETER_DEFAULTS else None)


# What the examples leave at its default.
OPTIONS = [
    ("layernorm", lambda t: {"eps": 0.5, "bias": None, "out_dtype": t.host.library.float32}),
    ("ln_add_dropout_bias", fixed(return_sum=True, **DROPOUT)),
    ("rn_add_dropout", fixed(return_sum=True, eps=0.5, p=1.0, seed=1)),
    ("ln_droppath", fixed(scale_by_keep=False, **DROPOUT)),
    ("droppath", fixed(scale_by_keep=False, p=0.5, seed=2**63 + 1)),
    ("bias_gelu", fixed(approximate="tanh")),
    ("geglu", fixed(approximate="tanh")),
    *(("bias_act", activation(act)) for act in MlpAct.__members__),
    ("bias_glu", fixed(act="silu", gate_last=False)),
    ("scale_add", fixed(scale_by_keep=False, **DROPOUT)),
    ("rn_add_dropout", fixed(weight_offset=1.0, p=0.0)),
    ("softmax", fixed(dim=1)),
    ("log_softmax", fixed(dim=0)),
    ("scale_mask_softmax_dropout", lambda t: {"masked_out": mask(t, (17, 136), [3]), "bias": t.normal((3, 1, 136))}),
    ("scale_mask_softmax_dropout", lambda t: {"x": t.normal((2, 7, 4)), "masked_out": None, "causal": True}),
    ("groupnorm", channels_last),
    ("celu_gn", fixed(alpha=0.5, weight=None)),
    ("bn_relu", channels_last),
    ("bn_relu", lambda t: {"residual": t.normal(t.shape), "momentum": 0.3, "unbiased_running_var": False}),
    ("bn_relu", fixed(running_mean=None, running_var=None)),
    ("bn_relu", fixed(weight=None, momentum=0.3)),
    ("bn_relu", fixed(training=False)),
    *(("bn_act", activation(act)) for act in Act.__members__),
    ("attention", fixed(bias=None, causal=True, scale=0.3)),
    ("attention across", fixed(bias=None, causal=True)),
    ("attention across", lambda t: {"bias": None, "masked_out": mask(t, (2, 1, 72, 136), [5])}),
    ("attention across", lambda t: {"relative_bias": t.normal((3, 207)), "masked_out": mask(t, (72, 136), [5])}),
    ("attention", lambda t: {"q": t.normal((2, 6, 72, 64)), "bias": t.normal((72,)), "causal": True}),
    ("attention", lambda t: {"layout": "SBHD", "bias": t.normal((2, 2))}),
    ("attention across", lambda t: {"window": 9, "key_lengths": integers(t, [136, 50]), "v": t.normal((2, 3, 136, 8))}),
    ("attention", lambda t: {"causal": True, "window": 9, "softcap": 2.0, "sinks": t.normal((3,))}),
    ("attention_varlen", lambda t: {"window": 9, "softcap": 2.0, "sinks": t.normal((3,)), "causal": False}),
    ("attention_varlen", lambda t: {"q_starts": integers(t, [3, 8, 8, 70]), "max_q": 500, **DROPOUT}),
    ("fused_self_attention", fixed(by_head=False)),
    ("fused_self_attention", lambda t: {"layout": "BSHD", "relative_bias": t.normal((3, 3)), "causal": True}),
    ("loss_ctc", lambda t: ragged(t) | {"reduction": "mean"}),
    ("loss_ctc", lambda t: ragged(t) | {"targets": [4, 4, 0, 7, 1], "blank": -1, "reduction": "sum"}),
    ("loss_ctc", lambda t: ragged(t) | {"logits": t.normal((3, 9, 29)), "time_major": False}),
    ("loss_ctc", lambda t: ragged(t) | {"target_lengths": integers(t, [3, 2, 2]), "zero_infinity": True}),
    ("loss_rnnt", lambda t: ragged(t) | {"reduction": "mean"}),
    ("loss_rnnt", lambda t: {"targets": t.integers((3, 6), 0, 28), "blank": -1, "reduction": "sum"}),
    ("loss_rnnt", lambda t: ragged(t) | {"fastemit_lambda": 0.25}),
    ("loss_rnnt", lambda t: {"logit_lengths": [8, 5, 2], "target_lengths": [3, 1, 1]}),
    ("loss_rnnt", fixed(clamp=0.125)),
    ("cross_entropy", lambda t: {"targets": t.integers((24,), -1, 3), "ignore_index": -1, "reduction": "mean"}),
    ("cross_entropy", fixed(reduction="sum", label_smoothing=0.1, softcap=2.0, z_loss=0.01)),
    ("linear_cross_entropy in chunks", fixed(reduction="none", label_smoothing=0.1, softcap=2.0, z_loss=0.01)),
    ("moe_route", fixed(normalize=False, groups=6, top_groups=2, scale=2.0)),
    ("moe_route in groups", fixed(normalize=False, group_top_k=1)),
    ("permute", fixed(dims=(0, 1, -1))),
    ("einsum", lambda t: {"equation": "ab,bc,c->a", "operands": tuple(map(t.normal, [(3, 4), (4, 5), (5,)]))}),
    (
        "conv2d_bias_act depthwise",
        lambda t: {"stride": 2, "padding": "same", "act": "relu6", "residual": t.constant((2, 7, 6, 64))},
    ),
    ("quantize_per_token", lambda t: {"x": t.constant((3, 8)) * integers(t, [[1], [0], [2]], np.float32)}),
    ("gemm_w8a8", lambda t: {"scale_a": 0.25, "scale_b": t.constant((1, 128)), "bias": t.constant((128,))}),
    ("moe_gemm_w8a8", lambda t: routing(t) | {"experts": experts(t, 8, 20, 256, "float16"), "scale_a": 0.5}),
    ("moe_gemm_w4a8", lambda t: routing(t) | {"experts": experts(t, 4, 20, 256, "bfloat16")}),
    (
        "moe_gemm_w4a16",
        lambda t: (
            routing(t) | {"x": t.constant((40, 3, 160)), "experts": experts(t, 4, 20, 160, groups=3, shuffled=True)}
        ),
    ),
    ("fused_experts", lambda t: routing(t) | {"w1": experts(t, 4, 48, 256, groups=4), "w2": experts(t, 4, 256, 24)}),
]


@pytest.mark.parametrize(("name", "changes"), OPTIONS, ids=[name for name, _ in OPTIONS])
def test_options(host, name, changes):
    trial = trial_of(host, name)
    assert_agrees(trial, changes(trial))


def test_a_block_of_8_bit_experts_quantises_its_rows(host):
    """A value near a tie may round either way, which moves a result by a step of one of its terms."""
    trial = trial_of(host, "fused_experts")
    weights = {"w1": experts(trial, 8, 48, 256), "w2": experts(trial, 8, 256, 24), "activation_bits": None}
    assert_agrees(trial, routing(trial) | weights, limit=1e-3)
