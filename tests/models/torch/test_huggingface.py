"""optimize(model) on Hugging Face's BERT, GPT-2, Llama and T5 families."""

import copy
from unittest import mock

import pytest
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.t5.modeling_t5 import T5LayerNorm

import lightop.torch as ops
from tests.models.torch.family import Family, FamilyChecks, assert_same_results, called_ops, report_of

VOCABULARY = 50


def tokens(device, length=9):
    ids = torch.randint(2, VOCABULARY, (2, length), generator=torch.Generator().manual_seed(length))
    mask = torch.arange(length) < torch.tensor([[length], [length - 3]])
    return {"input_ids": ids.to(device), "attention_mask": mask.long().to(device)}


def logits(model, device, **options):
    if model.config.is_encoder_decoder:
        options["decoder_input_ids"] = tokens(device, 7)["input_ids"]
    if model._compiled_call_impl:  # PyTorch 2.11 cannot trace the making of T5's cache
        options["use_cache"] = False
    return model(**tokens(device), **options).logits


def maker(model_class, **settings):
    return lambda **more: model_class(model_class.config_class(vocab_size=VOCABULARY, **settings | more))


LAYERS = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA = {**LAYERS, "num_key_value_heads": 2, "head_dim": 8, "rms_norm_eps": 1e-3}
T5 = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}
T5 |= {"dropout_rate": 0.0, "relative_attention_num_buckets": 8, "relative_attention_max_distance": 6}
GPT2 = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 32, "bos_token_id": 0, "eos_token_id": 1}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}

bert = maker(transformers.BertForMaskedLM, **LAYERS, **NO_DROPOUT)
gpt2 = maker(transformers.GPT2LMHeadModel, **GPT2, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
llama = maker(transformers.LlamaForCausalLM, **LLAMA)
t5 = maker(transformers.T5ForConditionalGeneration, **T5)
mt5 = maker(transformers.MT5ForConditionalGeneration, **T5, initializer_factor=0.5)

LLAMA_OPS = frozenset({"rmsnorm", "rn_add_dropout", "swiglu"})
T5_OPS = frozenset({"rmsnorm", "attention_bshd"})
FAMILIES = {
    family.name: family
    for family in (
        Family("bert", bert, logits, frozenset({"ln_add_dropout_bias", "bias_gelu"}), rate=0.05),
        Family("gpt2", gpt2, logits, frozenset({"ln_add_dropout", "bias_gelu", "bias_dropout_add"}), rate=0.05),
        Family("llama", llama, logits, LLAMA_OPS, rate=0.05),
        Family("t5", t5, logits, T5_OPS),
        Family("mt5", mt5, logits, T5_OPS | {"geglu"}),
    )
}
RELATIVES = [
    Family(name, maker(getattr(transformers, f"{name}ForCausalLM"), **LLAMA), logits, LLAMA_OPS)
    for name in ("Mistral", "Qwen2", "Qwen3")
]
each_family = pytest.mark.parametrize("family", FAMILIES.values(), ids=str)


@each_family
class TestFamilies(FamilyChecks):
    def test_save_pretrained_gives_a_stock_checkpoint(self, family, device, tmp_path):
        stock, fused = family.pair(device)
        fused.save_pretrained(tmp_path)
        loaded = type(stock).from_pretrained(tmp_path).to(device)
        assert loaded.config.architectures == [type(stock).__name__]
        torch.testing.assert_close(loaded.state_dict(), stock.state_dict(), rtol=0, atol=0)

    def test_hidden_states_and_attention_weights_are_still_given(self, family, device):
        def outputs(model):
            model.set_attn_implementation("eager")
            for layer in model.modules():  # T5's stacks have configurations of their own
                if hasattr(layer, "config"):
                    layer.config._attn_implementation = "eager"
            inputs = tokens(device)
            if model.config.is_encoder_decoder:
                inputs["decoder_input_ids"] = inputs["input_ids"]
            result = model(**inputs, use_cache=False, output_hidden_states=True, output_attentions=True)
            return dict(result), logits(model, device)

        want, got = map(outputs, family.pair(device))
        assert any("attentions" in name and len(weights) == 2 for name, weights in got[0].items())
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)

    def test_a_model_that_is_cast_to_float64_later_runs(self, family, device):
        want, got = (logits(model.double(), device) for model in family.pair(device))
        torch.testing.assert_close(got, want)


@pytest.mark.parametrize("family", RELATIVES, ids=str)
def test_llamas_relatives(family, device):
    stock, fused = family.pair(device)
    assert family.ops <= called_ops(lambda: family.loss(fused, device))
    assert_same_results(family.results(fused, device), family.results(stock, device))


@pytest.mark.parametrize("name", ["Bert", "Roberta", "Electra"])
def test_berts_attention_joins_its_projections_for_many_tokens(device, name):
    make = maker(getattr(transformers, f"{name}ForMaskedLM"), **LAYERS, **NO_DROPOUT)
    family = Family(name, make, lambda model, device: model(**tokens(device, 64)).logits, frozenset())
    stock, fused = family.pair(device)
    with mock.patch("torch.cat", wraps=torch.cat) as joins:
        got = family.results(fused, device)
    assert joins.call_count == 4
    want = family.results(stock, device)
    assert_same_results(got, want)
    if name == "Bert":
        torch.compiler.reset()
        fused.compile(backend="aot_eager", fullgraph=True)
        assert_same_results(family.results(fused, device), want)


DROPPING = {
    "bert": lambda: bert(hidden_dropout_prob=0.3),
    "gpt2": lambda: gpt2(resid_pdrop=0.3),
    "llama": lambda: llama(attention_dropout=0.3),
    "t5": lambda: t5(dropout_rate=0.3),
}


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("name", DROPPING)
def test_gradient_checkpointing_draws_the_same_masks_again(device, name, reentrant):
    family = Family(name, DROPPING[name], lambda *arguments: logits(*arguments, use_cache=False), frozenset())
    assert_checkpointing_draws_the_same_masks(family, family.pair(device)[1], device, reentrant)


def assert_checkpointing_draws_the_same_masks(family, model, device, reentrant):
    def results(seed):
        torch.manual_seed(seed)
        return family.results(model, device)

    want = results(1)
    assert results(2)[0] != want[0]
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_results(results(1), want)


@pytest.mark.parametrize("name", ["bert", "gpt2", "t5"])
def test_each_dropout_keeps_its_own_rate(device, name):
    """At a rate of 1 both models drop the same elements."""
    stock, fused = FAMILIES[name].pair(device)
    dropouts = [key for key, layer in stock.named_modules() if isinstance(layer, torch.nn.Dropout)]
    rates = [(key, "p") for key in dropouts if "attn_dropout" not in key and "self.dropout" not in key]
    rates += [(key, "dropout") for key, _ in stock.named_modules() if key.endswith("Attention")]
    for key, attribute in rates:
        pair = copy.deepcopy((stock, fused))
        for model in pair:
            setattr(model.get_submodule(key), attribute, 1.0)
        with sdpa_kernel(SDPBackend.MATH):  # the others divide by zero at this rate
            torch.testing.assert_close(logits(pair[1], device), logits(pair[0], device), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 2}, {"use_cache": False}, {"cache_implementation": "static"}], ids=str
)
@pytest.mark.parametrize("name", ["gpt2", "llama", "t5", "mt5"])
def test_generate(device, name, options):
    settings = {"min_new_tokens": 6, "max_new_tokens": 6, "do_sample": False, "pad_token_id": 0, **options}
    settings |= {"return_dict_in_generate": True, "output_logits": True, "disable_compile": True}
    want, got = (model.eval().generate(**tokens(device), **settings) for model in FAMILIES[name].pair(device))
    torch.testing.assert_close(got.logits, want.logits, rtol=1e-4, atol=1e-4)
    assert torch.equal(got.sequences, want.sequences)


@pytest.mark.parametrize("padded", [False, True])
def test_t5_continues_a_cache_with_several_tokens(device, padded):
    def continued(model):
        ids = tokens(device, 7)["input_ids"]
        mask = (torch.arange(7, device=device) >= torch.tensor([[0], [2 * padded]], device=device)).long()
        first = model(**tokens(device), decoder_input_ids=ids[:, :4], decoder_attention_mask=mask[:, :4])
        cache = {name: first[name] for name in ("cache", "past_key_values") if name in first.keys()}  # noqa: SIM118
        rest = model(**tokens(device), decoder_input_ids=ids[:, 4:], decoder_attention_mask=mask, **cache)
        return first.logits, rest.logits

    want, got = (continued(model.eval()) for model in FAMILIES["t5"].pair(device))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


@pytest.mark.cpu
def test_t5_saves_nothing_that_grows_with_the_square_of_the_length(device):
    model, length, largest = FAMILIES["t5"].pair(device)[1], 300, []
    ids = tokens(device, length)["input_ids"]
    with torch.autograd.graph.saved_tensors_hooks(lambda x: largest.append(x.numel()) or x, lambda x: x):
        model(ids, decoder_input_ids=ids)
    assert max(largest) < length * length


def test_t5_keeps_the_dense_bias_for_an_attention_that_it_does_not_know(device):
    family = FAMILIES["t5"]
    stock = family.pair(device)[0]
    layer = stock.encoder.block[1].layer[0].SelfAttention
    layer.__class__ = type("Custom", (type(layer),), {})
    model = copy.deepcopy(stock)
    report = report_of(model)
    assert "needs the dense position bias" in report
    assert_same_results(family.results(model, device), family.results(stock, device))


def test_a_block_with_a_hook_or_an_unknown_activation_is_left_and_reported():
    model = bert(hidden_act="laplace")
    model.bert.encoder.layer[0].intermediate.intermediate_act_fn = hooked = torch.nn.GELU()
    hooked.register_forward_hook(lambda *_: None)
    left = {entry.name: entry.detail for entry in ops.explain(ops.optimize(model)) if not entry.fused}
    assert "has a hook" in left["bert.encoder.layer.0.intermediate.intermediate_act_fn"]
    assert left["bert.encoder.layer.1.intermediate.intermediate_act_fn"].startswith("no pattern matches")


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("name", "model_class"),
    [
        ("google-bert/bert-base-uncased", transformers.BertForMaskedLM),
        ("openai-community/gpt2", transformers.GPT2LMHeadModel),
        ("google-t5/t5-small", transformers.T5ForConditionalGeneration),
    ],
)
def test_pretrained_models_give_the_same_logits(device, name, model_class):
    model = model_class.from_pretrained(name)
    with torch.no_grad():
        want = logits(model, device)
        assert "left: its" not in report_of(model)
        got = logits(model, device)
    assert (got - want).abs().max() <= 1e-5 * want.abs().max()
    assert torch.equal(got.argmax(-1), want.argmax(-1))


@pytest.mark.parametrize("norm", [LlamaRMSNorm, T5LayerNorm])
@pytest.mark.parametrize("weight_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("x_dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
def test_result_dtypes_stay(device, norm, weight_dtype, x_dtype, autocast):
    stock = norm(16).to(device, weight_dtype)
    x = torch.randn(3, 16, device=device, dtype=x_dtype)
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        torch.testing.assert_close(ops.optimize(copy.deepcopy(stock))(x), stock(x), rtol=1e-2, atol=1e-2)
