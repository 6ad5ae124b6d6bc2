"""Puts lightop into pretrained models and checks their answers, then trains small models beside the stock ones.

Without a network it does only the second. benchmarks/models.py has the speed.
"""

import copy
import sys
from collections.abc import Callable
from typing import Any

import diffusers
import timm
import torch
import transformers as hf
from torch import Tensor

import lightop.torch

STEPS = 50
TOLERANCE = 1e-3
HAS_CUDA = torch.cuda.is_available() and lightop.teller.layernorm([None], dtype="float32", device="cuda").supported
DEVICE = "cuda" if HAS_CUDA else "cpu"

# A model, and a function that gives its answer in words and the logits behind that.
Pretrained = tuple[Any, Callable[[Any], tuple[str, Tensor]]]


def fill_in(name: str) -> Pretrained:
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer("The capital of France is [MASK].", return_tensors="pt").to(DEVICE)

    def ask(model: Any) -> tuple[str, Tensor]:
        logits = model(**inputs).logits
        return tokenizer.decode(logits[0, 1:-1].argmax(-1)), logits

    return hf.AutoModelForMaskedLM.from_pretrained(name), ask


def generate(name: str, model_class: str, prompt: str) -> Pretrained:
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer(prompt, return_tensors="pt").to(DEVICE)

    def ask(model: Any) -> tuple[str, Tensor]:
        result = model.generate(**inputs, max_new_tokens=10, return_dict_in_generate=True, output_logits=True)
        return tokenizer.decode(result.sequences[0], skip_special_tokens=True), torch.cat(result.logits)

    return getattr(hf, model_class).from_pretrained(name, dtype=torch.float32), ask


def classify(name: str) -> Pretrained:
    stripes = torch.arange(224.0, device=DEVICE).sin().expand(1, 3, 224, 224)

    def ask(model: Any) -> tuple[str, Tensor]:
        logits = model(stripes)
        return f"ImageNet classes {logits[0].topk(3).indices.tolist()}", logits

    return timm.create_model(f"hf-hub:{name}", pretrained=True), ask


PRETRAINED: dict[str, Callable[[str], Pretrained]] = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": lambda name: generate(
        name, "AutoModelForCausalLM", "The library opens at nine and"
    ),
    "google-bert/bert-base-uncased": fill_in,
    "google-t5/t5-small": lambda name: generate(
        name, "AutoModelForSeq2SeqLM", "translate English to German: Thank you."
    ),
    "timm/resnet18.a1_in1k": classify,
}


def answers_agree(name: str) -> bool:
    try:
        model, ask = PRETRAINED[name](name)
    except OSError as failure:
        print(f"\nCould not load {name}: {str(failure).splitlines()[0]}")
        return True
    print(f"\nlightop.torch.optimize({name}, verbose=True)")
    with torch.no_grad():
        want, want_logits = ask(model.to(DEVICE).eval())
        got, got_logits = ask(lightop.torch.optimize(model, verbose=True))
    error = ((got_logits - want_logits).abs().max() / want_logits.abs().max()).item()
    print(f"  stock    {want!r}\n  lightop  {got!r}  (logits differ by {error:.0e})")
    return got == want and error < TOLERANCE


def small_models() -> dict[str, tuple[Any, Callable[[Any], Tensor]]]:
    """Each with its loss on a fixed batch. Nothing is dropped, since lightop draws other masks than PyTorch."""
    ids, labels = torch.randint(100, (4, 16), device=DEVICE), torch.randint(10, (4,), device=DEVICE)
    images = torch.randn(4, 3, 32, 32, device=DEVICE)
    layers = {"vocab_size": 100, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    bert = hf.BertConfig(**layers, intermediate_size=128, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    gpt2 = hf.GPT2Config(**layers, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    t5 = hf.T5Config(vocab_size=100, d_model=64, d_ff=128, num_layers=2, dropout_rate=0, decoder_start_token_id=0)
    swin = {"img_size": 32, "embed_dim": 32, "depths": (2, 2), "num_heads": (1, 2), "window_size": 4}
    # With ReLU and max pooling, the stock curve itself moves by percents when its input moves by one rounding.
    resnet = {"channels": (16, 16, 32, 32), "act_layer": "silu", "replace_stem_pool": True, "output_stride": 8}
    blocks = {"down_block_types": ("DownBlock2D",) * 2, "up_block_types": ("UpBlock2D",) * 2, "layers_per_block": 1}

    def language(model: Any) -> Any:
        return model(ids, labels=ids).loss

    def vision(model: Any) -> Tensor:
        return torch.nn.functional.cross_entropy(model(images), labels)

    return {
        "BERT": (hf.BertForMaskedLM(bert), language),
        "GPT-2": (hf.GPT2LMHeadModel(gpt2), language),
        "Llama": (hf.LlamaForCausalLM(hf.LlamaConfig(**layers, intermediate_size=128)), language),
        "T5": (hf.T5ForConditionalGeneration(t5), language),
        "Swin": (timm.models.SwinTransformer(**swin, num_classes=10, drop_path_rate=0), vision),
        "ResNet": (timm.create_model("resnet10t", num_classes=10, **resnet), vision),
        "UNet": (
            diffusers.UNet2DModel(**blocks, block_out_channels=(8, 16), norm_num_groups=4),
            lambda model: (model(images, 10).sample - images).square().mean(),
        ),
    }


def loss_curve(model: Any, loss_of: Callable[[Any], Tensor]) -> Tensor:
    optimizer = torch.optim.SGD(model.parameters(), lr=3e-3)
    losses = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = loss_of(model)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


def curves_agree(name: str, stock: Any, loss_of: Callable[[Any], Tensor]) -> bool:
    fused = lightop.torch.optimize(copy.deepcopy(stock.to(DEVICE).train()))
    want, got = loss_curve(stock, loss_of), loss_curve(fused, loss_of)
    error = ((got - want).abs().max() / want[0]).item()
    print(f"  {name:8}{want[0]:9.4f}{want[-1]:9.4f}{got[-1]:9.4f}{error:13.0e}", flush=True)
    return error < TOLERANCE


def main() -> int:
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    torch.backends.cudnn.allow_tf32 = False
    torch.manual_seed(0)
    checks = [answers_agree(name) for name in PRETRAINED]
    print(f"\nLoss over {STEPS} steps on the {DEVICE.upper()}\n  model       first    stock  lightop  largest gap")
    checks += [curves_agree(name, *model) for name, model in small_models().items()]
    print("\nThe models agree.\n" if all(checks) else "\nTHE MODELS DISAGREE.\n")
    return int(not all(checks))


if __name__ == "__main__":
    sys.exit(main())
