"""The code of the PyTorch guides runs, and gives the results that stock code does."""

import re

import pytest
import tokenizers
import torch
import transformers

import lightop.torch as ops
from tests import ROOT
from tests.package.test_docs import FENCE

(_, FINE_TUNING), (_, WITH_LORA) = FENCE.findall((ROOT / "docs/fine-tuning.md").read_text())
((_, QUANTISING),) = FENCE.findall((ROOT / "docs/quantise-and-generate.md").read_text())
PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPTIMIZE = re.search(r"^lightop\.torch\.optimize.*\n", FINE_TUNING, re.MULTILINE)[0]


def save_a_tiny_model(folder):
    characters = {chr(code): code for code in range(128)}
    splitter = tokenizers.Tokenizer(tokenizers.models.BPE(characters, []))
    options = {"pad_token": "\0", "chat_template": "{{ messages[0].content }}"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, **options).save_pretrained(folder)
    sizes = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=1)).save_pretrained(folder)


@pytest.fixture(params=["tiny", pytest.param(PRETRAINED, marks=pytest.mark.full)])
def name(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    save_a_tiny_model("tiny")
    return request.param


def on_the_cpu(script, name):
    return script.replace(PRETRAINED, name).replace("torch.cuda.is_available()", "False")


@pytest.mark.parametrize("addition", ["", WITH_LORA], ids=["all weights", "LoRA"])
def test_fine_tuning(name, addition, tmp_path, capsys):
    script = on_the_cpu(FINE_TUNING, name)

    def train(line):
        torch.manual_seed(0)
        exec(script.replace(OPTIMIZE, addition + line), names := {})
        return names["model"], list(map(float, re.findall(r"step \d: loss (.*)", capsys.readouterr().out)))

    (_, stock), (model, losses) = train(""), train(OPTIMIZE)
    assert any(entry.fused for entry in ops.explain(model))
    assert losses[-1] < losses[0]
    assert losses == pytest.approx(stock, abs=1e-3)
    assert (tmp_path / "tuned" / ("adapter_model.safetensors" if addition else "model.safetensors")).exists()


def test_quantising_and_generating(name, capsys):
    exec(on_the_cpu(QUANTISING, name), names := {})
    model, prompt, tokens = names["model"], names["prompt"], names["tokens"]
    assert isinstance(model.model.layers[0].mlp.up_proj, ops.nn.QuantizedLinear)
    assert name == "tiny" or "Paris" in capsys.readouterr().out

    # In bfloat16 a near tie may fall either way, so each token need only be within rounding of the best.
    start = prompt.input_ids.shape[1]
    unsaved = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    ops.quantize(unsaved, "w4a16", group_size=32)
    logits = unsaved(tokens).logits[0, start - 1 : -1].float()
    chosen = logits.gather(1, tokens[0, start:, None])[:, 0]
    assert len(chosen) > 1
    torch.testing.assert_close(chosen, logits.amax(1), rtol=2**-6, atol=0)
