"""The code of docs/fine-tuning.md trains as it does without lightop."""

import re

import pytest
import tokenizers
import torch
import transformers

import lightop.torch as ops
from tests import ROOT
from tests.package.test_docs import FENCE

(_, SCRIPT), (_, WITH_LORA) = FENCE.findall((ROOT / "docs/fine-tuning.md").read_text())
PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPTIMIZE = re.search(r"^lightop\.torch\.optimize.*\n", SCRIPT, re.MULTILINE)[0]


def save_a_tiny_model(folder):
    characters = {chr(code): code for code in range(128)}
    splitter = tokenizers.Tokenizer(tokenizers.models.BPE(characters, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, pad_token="\0").save_pretrained(folder)
    sizes = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=1)).save_pretrained(folder)


@pytest.mark.parametrize("addition", ["", WITH_LORA], ids=["all weights", "LoRA"])
@pytest.mark.parametrize("name", ["tiny", pytest.param(PRETRAINED, marks=pytest.mark.full)])
def test_the_guide(name, addition, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_a_tiny_model("tiny")
    script = SCRIPT.replace(PRETRAINED, name).replace("torch.cuda.is_available()", "False")

    def train(line):
        torch.manual_seed(0)
        exec(script.replace(OPTIMIZE, addition + line), names := {})
        return names["model"], list(map(float, re.findall(r"step \d: loss (.*)", capsys.readouterr().out)))

    (_, stock), (model, losses) = train(""), train(OPTIMIZE)
    assert any(entry.fused for entry in ops.explain(model))
    assert losses[-1] < losses[0]
    assert losses == pytest.approx(stock, abs=1e-3)
    assert (tmp_path / "tuned" / ("adapter_model.safetensors" if addition else "model.safetensors")).exists()
