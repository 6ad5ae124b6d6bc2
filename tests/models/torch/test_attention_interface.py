"""A model of transformers' runs lightop's attention without a dense mask, and nothing but its speed changes.

On the CPU the teller is made to say yes, and float32 shows any slip. A GPU takes the teller's word, in bfloat16.
"""

import copy
import pickle
import re
from collections import Counter

import peft
import pytest
import torch
import transformers as hf
from torch.nn.attention import SDPBackend, sdpa_kernel

import lightop.torch as ops
from lightop._core.break_evens import NEVER, break_even
from lightop._ops.attention import payoff
from lightop.torch._rules.band_mask import BandMask
from tests.models.blocks import attention_break_evens, counted_ops, fuse_attention_at_any_size

LENGTH = 24
SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
WINDOWED = GROUPED | {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
MODELS = {
    "llama": ("LlamaForCausalLM", "sdpa", GROUPED),
    "eager llama": ("LlamaForCausalLM", "eager", GROUPED),
    "gemma 3": ("Gemma3ForCausalLM", "sdpa", WINDOWED),
    "gemma 2": ("Gemma2ForCausalLM", "eager", WINDOWED | {"attn_logit_softcapping": 0.5}),
    "gpt-oss": ("GptOssForCausalLM", "eager", WINDOWED | {"num_local_experts": 2, "num_experts_per_tok": 2}),
    "modernbert": ("ModernBertForMaskedLM", "sdpa", {"local_attention": 6, "cls_token_id": 1, "sep_token_id": 2}),
    "bert": (
        "BertForMaskedLM",
        "sdpa",
        {"attention_probs_dropout_prob": 0.0, "hidden_dropout_prob": 0.0, "use_cache": False},
    ),
}
DECODERS = list(MODELS)[:5]


@pytest.fixture(autouse=True)
def attention_pays(monkeypatch, device):
    if device == "cpu":
        fuse_attention_at_any_size(monkeypatch, causal_attention=NEVER, padded_attention=NEVER)
    elif break_even("masked_attention", "torch", "cuda", dtype="bfloat16") == NEVER:
        pytest.skip("only on Hopper does lightop's attention beat PyTorch's")
    with sdpa_kernel(SDPBackend.MATH):  # cuDNN takes seconds to plan each new shape
        yield


@pytest.fixture
def dense_masks(monkeypatch):
    """Has an item for each time that one is asked for."""
    made, dense = [], BandMask.dense
    monkeypatch.setattr(BandMask, "dense", lambda mask: made.append(mask.shape) or dense(mask))
    return made


def twins(name, device, **options):
    cls, implementation, settings = MODELS[name]
    torch.manual_seed(0)
    config = getattr(hf, cls).config_class(**SIZES, **TOKENS, **settings, initializer_range=0.15)
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    stock = getattr(hf, cls)._from_config(config, attn_implementation=implementation, dtype=dtype).to(device)
    return stock, ops.optimize(copy.deepcopy(stock), **options)


def batch(kind, device):
    tokens = torch.arange(LENGTH)
    inputs = {
        "plain": {},
        "padded": {"attention_mask": (tokens < torch.tensor([[LENGTH], [LENGTH - 3]])).long()},
        "left-padded": {"attention_mask": (tokens >= torch.tensor([[0], [9]])).long()},
        "packed": {"position_ids": torch.stack([tokens % 10, (tokens + 1) % 17]), "use_cache": False},
    }[kind]
    inputs["input_ids"] = torch.randint(3, 64, (2, LENGTH), generator=torch.Generator().manual_seed(1))
    return {name: value.to(device) if isinstance(value, torch.Tensor) else value for name, value in inputs.items()}


def step(model, inputs):
    """On a GPU, PyTorch's kernels disagree about a query that sees no key, so padding counts for nothing there."""
    logits = model(**inputs).logits
    logits = logits * inputs["attention_mask"][..., None] if logits.is_cuda and "attention_mask" in inputs else logits
    grads = torch.autograd.grad(logits.sin().sum(), list(model.parameters()), allow_unused=True)
    return logits.detach(), torch.cat([each.flatten() for each in grads if each is not None])


def assert_agree(results, wanted):
    for got, want in zip(results, wanted, strict=True):
        assert (got - want).norm() <= (1e-4 if got.dtype == torch.float32 else 0.08) * want.norm()


def attention_calls(counts):
    return Counter(name.removeprefix("joined_") for name in counts.elements() if "attention" in name)


@pytest.mark.parametrize("name", MODELS)
def test_training_steps(name, device, dense_masks):
    stock, model = twins(name, device)
    windowed, is_eager = name not in ("llama", "eager llama", "bert"), MODELS[name][1] == "eager"
    expected = {
        "plain": {"attention_bshd": 2} if is_eager else {"attention_bshd": 1} if windowed else {},
        "padded": {"attention_bshd": 2},
        **({"packed": {"attention_varlen": 2}} if name in DECODERS and name != "gpt-oss" else {}),
        "left-padded": {"attention_bshd": 2},
    }
    for kind, calls in expected.items():
        dense_masks.clear()
        with counted_ops(ops) as counts:
            results = step(model, batch(kind, device))
        assert_agree(results, step(stock, batch(kind, device)))
        assert attention_calls(counts) == calls or (kind == "plain" and device == "cuda"), kind
        # Eager attention without sinks gives a query that sees no key the mean of them all.
        assert bool(dense_masks) == (kind == "left-padded" and name in ("eager llama", "gemma 2")), kind
    assert model.config.to_dict() == stock.config.to_dict()
    assert model.config._attn_implementation == stock.config._attn_implementation


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", ["gemma 3", "gemma 2", "gpt-oss"])
def test_a_cache_that_grows_past_the_window(name, cache, device):
    stock, model = twins(name, device)
    inputs = batch("left-padded", device)

    @torch.no_grad()
    def logits(model):
        own = hf.StaticCache(model.config, 40) if cache == "static" else hf.DynamicCache(config=model.config)
        for first, end in ((0, 12), (12, 13), (13, 16), (16, 17)):
            ids, mask = inputs["input_ids"][:, first:end], inputs["attention_mask"][:, :end]
            yield model(ids, mask, None, own, use_cache=True).logits[:, -1]

    with counted_ops(ops) as counts:
        results = list(logits(model))
    assert_agree(results, logits(stock))
    assert attention_calls(counts) == {"attention_bshd": 8}


@pytest.mark.cpu
@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static", "disable_compile": True}, {"num_beams": 2}])
@pytest.mark.parametrize("name", ["llama", "gemma 2"])
def test_generate(name, options, device):
    stock, model = twins(name, device)
    for kind in ("plain", "left-padded"):
        got, want = (each.generate(**batch(kind, device), max_new_tokens=4, **options) for each in (model, stock))
        assert got.equal(want)


def test_berts_joined_projections_get_one_gradient(device):
    stock, model = twins("bert", device)
    inputs = {name: value.repeat(3, 1) for name, value in batch("padded", device).items()}  # on the CPU, enough to join
    with counted_ops(ops) as counts:
        results = step(model, inputs)
    assert_agree(results, step(stock, inputs))
    assert counts["joined_attention_bshd"] == 2


def test_a_part_that_has_a_rule_but_takes_no_mask_costs_no_dense_one(device):
    stock, _ = twins("gemma 2", device)
    model = ops.optimize(peft.get_peft_model(stock, peft.LoraConfig(target_modules=["q_proj"])))
    with counted_ops(ops) as counts:
        model(**batch("padded", device))
    assert attention_calls(counts) == {"attention_bshd": 2}


def test_attention_weights_are_still_returned(device):
    stock, model = twins("gemma 2", device)
    got, want = (each(**batch("padded", device), output_attentions=True).attentions for each in (model, stock))
    assert len(got) == 2
    assert_agree(got, want)


@pytest.mark.parametrize(
    ("name", "excluded"), [("gemma 3", "*.0.self_attn"), ("gemma 2", "*.0.self_attn"), ("bert", "*.0.attention")]
)
def test_an_excluded_layer_gets_the_dense_mask(name, excluded, device):
    stock, model = twins(name, device, exclude=excluded)
    with counted_ops(ops) as counts:
        results = step(model, batch("padded", device))
    assert_agree(results, step(stock, batch("padded", device)))
    assert attention_calls(counts) == {"attention_bshd": 1}


@pytest.mark.parametrize("name", ["gemma 3", "gemma 2"])
def test_a_hook_reads_the_mask_as_a_tensor(name, device):
    seen = []

    def note(layer, arguments, options):
        mask = options["attention_mask"]
        seen.append([mask[:, 0], 2 * mask, torch.ones(1, device=device) + mask, torch.cat([mask]), mask.sum(3)])

    for each in twins(name, device):
        each.model.layers[0].register_forward_pre_hook(note, with_kwargs=True)
        each(**batch("packed", device))
    torch.testing.assert_close(*seen, rtol=0, atol=0)


def test_a_function_that_the_user_registers_gets_a_tensor(device, monkeypatch):
    _, model = twins("gemma 3", device)
    table, masks = hf.modeling_utils.ALL_ATTENTION_FUNCTIONS, []
    sdpa = table["sdpa"]
    monkeypatch.setitem(table._global_mapping, "sdpa", lambda *a, **options: masks.append(a[4]) or sdpa(*a, **options))
    model(**batch("padded", device))
    assert [type(mask) for mask in masks] == [torch.Tensor] * 2


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_of_a_pickled_model(device, reentrant, dense_masks):
    stock, model = twins("gemma 3", device)
    model = pickle.loads(pickle.dumps(model))
    dense_masks.clear()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with counted_ops(ops) as counts:
        for each in (model, stock):
            each(**batch("packed", device)).logits.sin().sum().backward()
    assert_agree(*([torch.cat([p.grad.flatten() for p in each.parameters()])] for each in (model, stock)))
    assert attention_calls(counts) == {"attention_varlen": 4}
    assert not dense_masks


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")
def test_both_passes_of_a_checkpoint_drop_the_same_weights(device, monkeypatch):
    """The first runs without autograd, and attention pays only in training."""
    if device == "cpu":
        by_mode = [attention_break_evens(stock_attention=keys, padded_attention=NEVER) for keys in (0, NEVER)]
        monkeypatch.setattr(payoff, "_ask_teller", lambda _, training, *call: by_mode[training])
    _, model = twins("bert", device)
    for layer in model.bert.encoder.layer:
        layer.attention.self.dropout.p = 0.5

    def gradient():
        torch.manual_seed(0)
        model.zero_grad()
        model(**batch("plain", device)).logits.sin().sum().backward()
        return [model.bert.encoder.layer[0].attention.self.value.weight.grad]

    want = gradient()
    model.gradient_checkpointing_enable({"use_reentrant": True})
    with counted_ops(ops) as counts:
        assert_agree(gradient(), want)
    assert attention_calls(counts) == {"attention_bshd": 4}


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")
@pytest.mark.parametrize(
    ("name", "kind", "part"),
    [
        ("gemma 3", "packed", "model"),
        ("gemma 3", "packed", "layers"),
        ("gemma 2", "left-padded", "model"),
        ("bert", "padded", "checkpointed model"),
    ],
)
def test_it_compiles_without_a_break(name, kind, part, device):
    stock, model = twins(name, device)
    graphs = []
    torch.compiler.reset()
    if part == "checkpointed model":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    for each in model.model.layers if part == "layers" else [model]:
        each.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    assert_agree(step(model, batch(kind, device)), step(stock, batch(kind, device)))
    assert all(re.search(r"lightop\.(joined_)?attention", graph.print_readable(False)) for graph in graphs)
