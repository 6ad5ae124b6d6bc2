"""`generate` gives what `model.generate` does. On the CPU a stand-in takes the place of CUDA's graphs."""

import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import peft
import pytest
import tokenizers
import torch
import transformers

import lightop.torch as ops
from lightop._fuse import classes
from lightop.torch.generation import cuda, steps
from lightop.torch.generation.cache import CACHE
from tests import ROOT
from tests.models.torch.decoders import EAGER, GRAPH, STEPS, STOCK_CALL, assert_as_stock, cache_of, prompt, tiny

PADDED = (3, 0, 6)


def in_full(*values):
    return [pytest.param(each, marks=pytest.mark.full) for each in values]


class Streamer:
    def __init__(self):
        self.calls = []

    def put(self, tokens):
        self.calls.append((tokens.device.type, tokens.tolist()))

    def end(self):
        self.calls.append("end")


@pytest.mark.parametrize("padding", [(0,), PADDED], ids=["alone", "padded"])
@pytest.mark.parametrize(
    "family",
    ["llama", "gpt2", "gemma2", "qwen3_moe", "gpt_oss", *in_full("opt", "mistral", "qwen3", "gemma3_text", "mixtral")],
)
def test_a_graph_gives_the_stock_tokens(device, graphs, unfused, log, family, padding):
    assert_as_stock(tiny(family, device), padding)
    assert log.messages == [f"{GRAPH} the steps, up to token {7 + STEPS - 1}"]
    assert graphs is None or graphs.replays == STEPS - 2


@pytest.mark.parametrize("family", ["llama", "mistral", *in_full("gpt2", "gemma2", "qwen3_moe", "gpt_oss")])
def test_eager_steps_give_the_stock_tokens(device, unfused, log, monkeypatch, family):
    monkeypatch.setattr(cuda, "has_graphs", lambda device: False)
    assert_as_stock(tiny(family, device), PADDED)
    assert log.messages == [EAGER]


@pytest.mark.full
@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_an_optimised_models_eager_steps_are_fused(device, log, monkeypatch, family):
    monkeypatch.setattr(cuda, "has_graphs", lambda device: False)
    with mock.patch.object(steps, "fuse", wraps=steps.fuse) as fuse:
        assert_as_stock(ops.optimize(tiny(family, device)), PADDED)
    assert (fuse.call_count, log.messages) == (1, [EAGER])


@pytest.mark.cpu
@pytest.mark.parametrize(("padding", "products"), [((0,), STEPS - 2), (PADDED, 0)])
def test_a_large_layers_one_row_is_a_batch_of_products(device, monkeypatch, padding, products):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    model = tiny(vocab_size=4112)
    model.lm_head.bias = torch.nn.Parameter(torch.randn(4112))
    with mock.patch("torch.bmm", wraps=torch.bmm) as bmm:
        assert_as_stock(model, padding)
    assert bmm.call_count == products


@pytest.mark.parametrize("family", ["bloom", "mpt", "gpt_neo"])
def test_a_model_that_takes_the_length_from_a_shape_is_not_captured(device, graphs, unfused, log, family):
    assert_as_stock(tiny(family, device), PADDED)
    assert "the model's own code reads" in log.messages[0]
    assert log.messages[1:] == [EAGER]


@pytest.mark.cpu
def test_a_layer_takes_nine_launches(device, graphs):
    counts = []
    for layers in (2, 3):
        assert_as_stock(tiny(num_hidden_layers=layers))
        counts.append(len(graphs.launches))
    assert counts[1] - counts[0] == 9


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"num_key_value_heads": 4}),
        ("qwen3", {}),
        *(
            pytest.param(each, {}, marks=pytest.mark.full)
            for each in ("mistral", "gemma3_text", "gpt_oss", "qwen3_moe")
        ),
    ],
    ids=str,
)
def test_the_rotary_embedding_writes_the_cache(device, graphs, family, changes):
    assert_as_stock(tiny(family, **changes), PADDED)
    assert [name for name in graphs.launches if "rope" in name or name == "index_copy_"] == ["rope_append"] * 2


@pytest.mark.cpu
def test_the_attention_that_cuda_composes_in_float32_is_captured(llama, log, monkeypatch):
    monkeypatch.setattr("lightop._ops.attention.ops.fusing_pays", lambda *arguments: False)
    assert_as_stock(llama, PADDED)
    assert GRAPH in log.text


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", *in_full("gpt2", "gpt_oss")])
@pytest.mark.parametrize("scheme", ["w4a16", *in_full("w8a8", "w4a8", "fp8")])
def test_quantised_models(device, graphs, unfused, log, family, scheme):
    model = tiny(family, device, attention_bias=True).to(torch.float32 if device == "cpu" else torch.bfloat16)
    ops.quantize(model, scheme, group_size=32, verbose=False)
    assert_follows_stock_logits(model, 1e-4 if (device, scheme) == ("cpu", "w4a16") else 0.15)
    assert GRAPH in log.text
    if graphs is not None and family == "llama":
        # With 8-bit rows, a norm or the gate quantises them for all but attention's last layer.
        products = [sum(each.startswith(f"quantized_{op}") for each in graphs.launches) for op in ("linear", "gemm")]
        assert products == ([2 * 4, 0] if scheme == "w4a16" else [2 * 1, 2 * 3])


@pytest.mark.cpu
def test_joined_layers_take_the_rows_that_a_norm_or_swiglu_has_quantised(device, graphs):
    model = ops.quantize(tiny(), "w8a8", verbose=False)
    assert_follows_stock_logits(model, 0.15)
    counts = {name: graphs.launches.count(name) for name in graphs.launches if "quantize" in name}
    assert counts == {"rmsnorm_quantize": 2 * 2, "glu_quantize": 2, "quantized_gemm": 2 * 3, "quantized_linear": 2}


def assert_follows_stock_logits(model, tolerance):
    """Where rounding may choose another token, the stock model is made to follow lightop's."""
    options = prompt(model, PADDED) | {"max_new_tokens": STEPS, "return_dict_in_generate": True, "output_logits": True}
    got = ops.generate(model, **options)
    want = model.generate(**options, prefix_allowed_tokens_fn=lambda row, ids: [got.sequences[row, len(ids)].item()])
    logits, wanted = torch.stack(got.logits), torch.stack(want.logits)
    assert (logits - wanted).norm() <= tolerance * wanted.norm()


def test_bfloat16(llama, log):
    assert_follows_stock_logits(llama.bfloat16(), 0.05)
    assert GRAPH in log.text


@pytest.mark.parametrize("least", [{"min_new_tokens": 7}, {"min_length": 16}], ids=str)
def test_no_ending_token_comes_before_the_least_length(llama, log, least):
    likely = assert_as_stock(llama).sequences[0, -STEPS:].tolist()
    result = assert_as_stock(llama, eos_token_id=likely[2:4], **least)
    barred = [bool(scores[0, likely[2:4]].isneginf().all()) for scores in result.scores]
    assert barred[:4] == [True] * 4
    assert not barred[-1]
    assert GRAPH in log.text


def test_sampling_draws_the_stock_tokens(llama, log):
    options = {"temperature": 1.3, "top_k": 20, "top_p": 0.95, "repetition_penalty": 1.2, "no_repeat_ngram_size": 2}
    assert_as_stock(llama, (2, 0), do_sample=True, num_return_sequences=2, **options)
    assert GRAPH in log.text


@pytest.mark.parametrize("do_sample", [False, True])
def test_a_step_that_ran_ahead_leaves_no_trace(llama, log, do_sample):
    sequences = assert_as_stock(llama, (2, 0), do_sample=do_sample).sequences
    ends = [sequences[0, 7 + 4].item(), sequences[1, 7 + 8].item()]
    assert 7 + 3 < assert_as_stock(llama, (2, 0), do_sample=do_sample, eos_token_id=ends).sequences.shape[1] < 7 + STEPS
    assert log.text.count(GRAPH) == 2


def test_no_step_runs_ahead_of_the_last_position(device, graphs, unfused, log):
    def at_the_last(ids, scores):
        return torch.full((len(ids),), ids.shape[1] == 13, device=ids.device)

    assert_as_stock(tiny("gpt2", device, n_positions=12), stopping_criteria=[at_the_last])
    assert GRAPH in log.text


def test_callbacks_get_the_stock_calls(llama, log):
    def calls_of(generate):
        seen = Streamer()

        def process(ids, scores):
            seen.calls.append(("processor", ids.tolist()))
            return scores.roll(ids.shape[1], -1)

        def stop(ids, scores):
            seen.calls.append(("criterion", ids.tolist(), scores))
            return torch.full((len(ids),), ids.shape[1] == 17, device=ids.device)

        return generate(prompt(llama)["input_ids"], None, [process], [stop], streamer=seen, max_length=30), seen.calls

    (want, wanted_calls), (got, calls) = (
        calls_of(llama.generate),
        calls_of(lambda *a, **k: ops.generate(llama, *a, **k)),
    )
    assert got.equal(want)
    assert calls == wanted_calls
    assert GRAPH in log.text


def test_stop_strings(llama, log):
    words = {f"{chr(97 + n // 8)}{chr(65 + n % 8)}": n for n in range(63)} | {"abcdef": 63}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="abcdef"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    tokenizer.convert_tokens_to_string = "".join
    text = "".join(tokenizer.convert_ids_to_tokens(assert_as_stock(llama).sequences[0, 7 + 5 : 7 + 7]))
    assert assert_as_stock(llama, stop_strings=[text[1:]], tokenizer=tokenizer).sequences.shape[1] <= 7 + 7
    assert log.text.count(GRAPH) == 2
    with pytest.raises(ValueError, match="tokenizer"):
        ops.generate(llama, **prompt(llama), stop_strings=[text], max_new_tokens=1)


def test_other_ways_to_give_the_prompt(llama, log):
    ids = prompt(llama)["input_ids"]
    assert_as_stock(llama, input_ids=None, attention_mask=None)
    assert_as_stock(llama, position_ids=torch.arange(20, 27, device=ids.device)[None])
    assert_as_stock(llama, (0, 0), input_ids=ids.expand(2, -1).cpu(), attention_mask=None)
    with torch.inference_mode():
        options = {"inputs_embeds": llama.get_input_embeddings()(ids), "max_new_tokens": STEPS}
        assert ops.generate(llama, **options).equal(llama.generate(**options))
    assert log.text.count(GRAPH) == 4


@pytest.mark.parametrize(("count", "captures"), [(1, 0), (2, 0), (9, 0), (10, 1)])
def test_a_few_tokens_are_not_worth_a_capture(llama, log, count, captures):
    assert_as_stock(llama, max_new_tokens=count)
    assert log.text.count(GRAPH) == captures


def test_a_conversation_goes_on_in_the_callers_cache(device, graphs, unfused, log):
    model, turns = tiny("qwen3", device), []
    for generate in (model.generate, lambda *given, **options: ops.generate(model, *given, **options)):
        ids, cache = prompt(model)["input_ids"], transformers.DynamicCache(config=model.config)
        for _ in range(2):
            ids = generate(torch.cat([ids, ids[:, :2]], 1), max_new_tokens=STEPS, pad_token_id=64, **{CACHE: cache})
        turns.append((ids.tolist(), cache.get_seq_length()))
    assert turns[0] == turns[1]
    assert log.text.count(GRAPH) == 2
    assert all(layer.keys.untyped_storage().nbytes() == layer.keys.nbytes for layer in cache.layers)


@pytest.mark.parametrize("padding", [(0,), PADDED], ids=["alone", "padded"])
def test_a_full_cache_grows(device, graphs, unfused, log, monkeypatch, padding):
    monkeypatch.setattr(steps, "ROOM", 0)
    monkeypatch.setattr(steps, "LEAST_ROOM", 9)
    assert_as_stock(tiny("qwen3", device), padding, max_new_tokens=30)
    assert log.messages[:3] == [f"{GRAPH} the steps, up to token {end}" for end in (16, 25, 34)]
    assert graphs is None or graphs.streams == 1


def test_a_limit_that_is_never_reached_takes_no_memory(llama):
    end = assert_as_stock(llama).sequences[0, -1].item()
    assert_as_stock(llama, max_new_tokens=10**12, eos_token_id=end)


def test_a_model_may_drop_its_cache_on_the_way(device, graphs, unfused, log):
    """Phi-3 does where its rotary embedding changes."""
    assert_as_stock(tiny("phi3", device), max_new_tokens=24)
    assert GRAPH in log.text


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 2}, {"use_cache": False}, {"output_hidden_states": True}, {"prompt_lookup_num_tokens": 2}],
    ids=lambda options: next(iter(options)),
)
def test_other_calls_go_to_the_model(llama, log, options):
    assert_as_stock(llama, **options, max_new_tokens=4, tolerance=0)
    assert [message[: len(STOCK_CALL)] for message in log.messages] == [STOCK_CALL]


def test_other_models_go_to_their_own_generate(device, log):
    hooked, calls = tiny(device=device), []
    hooked.lm_head.register_forward_hook(lambda layer, *others: calls.append(layer))
    for model in (hooked, tiny("mamba", device), tiny(device=device).double()):
        options = prompt(model) | {"max_new_tokens": 4}
        assert ops.generate(model, **options).equal(model.generate(**options))
    assert calls == [hooked.lm_head] * 8
    assert log.text.count(STOCK_CALL) == 3


def test_bad_arguments_get_the_stock_errors(llama):
    with pytest.raises(TypeError, match="must have a generate method, got LlamaModel"):
        ops.generate(llama.model)
    with pytest.raises(ValueError, match="max_tokens"):
        ops.generate(llama, **prompt(llama), max_tokens=3)


def test_adapters(llama, unfused, log):
    model = peft.get_peft_model(llama, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)).eval()
    adapted = assert_as_stock(model, PADDED).sequences
    with model.disable_adapter():
        assert not assert_as_stock(model, PADDED).sequences.equal(adapted)
    assert log.text.count(GRAPH) == 2
    assert_as_stock(model, PADDED, adapter_names=["default", "__base__", "default"])
    assert log.messages[-1].startswith(STOCK_CALL)


def snapshot(model):
    def held(layer):
        return {key: list(each.items()) if isinstance(each, dict) else each for key, each in vars(layer).items()}

    layers = [(type(layer), repr({**held(layer), "_modules": None})) for layer in model.modules()]
    return layers, repr(vars(model.config)), {key: each.data_ptr() for key, each in model.state_dict().items()}


@pytest.mark.parametrize("optimised", [False, *in_full(True)])
def test_the_model_is_as_it_was_during_a_call_and_after_an_exception(llama, log, optimised):
    llama(**prompt(llama), output_hidden_states=True)  # which leaves hooks
    model = ops.optimize(llama, exclude="*.0.mlp") if optimised else llama
    before = snapshot(model)

    def interrupt(ids, scores):
        if ids.shape[1] == 7 + 6:
            assert snapshot(model) == before
            raise KeyboardInterrupt
        return scores

    with pytest.raises(KeyboardInterrupt):
        ops.generate(model, **prompt(model), max_new_tokens=STEPS, logits_processor=[interrupt])
    assert snapshot(model) == before
    assert_as_stock(model)
    assert log.text.count(GRAPH) == 2


def test_a_later_call_sees_every_change(llama):
    first = assert_as_stock(llama).sequences
    llama.model.layers[0].self_attn.k_proj.weight.data.neg_()
    llama.model.layers[1].mlp.up_proj = torch.nn.Linear(64, 64, bias=False, device=llama.device)
    llama.model.layers[1].self_attn.scaling = 2.0
    assert not assert_as_stock(llama).sequences.equal(first)


def test_a_call_keeps_nothing(device, graphs):
    def live_tensors():
        return sum(type(each) is torch.Tensor for each in gc.get_objects())

    model = tiny(device=device)
    options = prompt(model) | {"max_new_tokens": STEPS}
    ops.generate(model, **options)
    gc.collect()
    before = live_tensors(), sum(map(len, classes._classes.values()))
    gc.disable()  # joined weights must not wait for the collector
    try:
        ops.generate(model, **options)
        assert (live_tensors(), sum(map(len, classes._classes.values()))) == before
    finally:
        gc.enable()
    weight = weakref.ref(model.lm_head.weight)
    del model
    gc.collect()
    assert weight() is None


def test_threads_share_a_model(llama, log):
    calls = [prompt(llama, padding) | {"max_new_tokens": STEPS} for padding in ((0,), PADDED, (1, 0))]
    with ThreadPoolExecutor(3) as threads:
        results = list(threads.map(lambda options: ops.generate(llama, **options).tolist(), calls))
    assert results == [llama.generate(**options).tolist() for options in calls]
    assert log.text.count(GRAPH) == 3


@pytest.mark.full
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_pretrained_models(device, graphs, log, name):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    tokenizer.pad_token = tokenizer.eos_token
    texts = tokenizer(["The capital of France is", "Once upon a time, in a land far away,"], padding=True)
    result = assert_as_stock(model, **texts.convert_to_tensors("pt").to(device), max_new_tokens=24, tolerance=1e-3)
    assert cache_of(result).get_seq_length() == result.sequences.shape[1] - 1
    assert GRAPH in log.text


@pytest.mark.full
@pytest.mark.cpu
def test_the_benchmark_runs(device):
    script = ROOT / "benchmarks" / "generation.py"
    options = "--device", "cpu", "--only", "Tiny*", "--contenders", "stock", "lightop", "--prompt", "8", "--tokens", "9"
    table = subprocess.run([sys.executable, script, *options], capture_output=True, text=True, check=True).stdout
    assert "w4a16" in table
