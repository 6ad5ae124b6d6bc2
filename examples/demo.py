"""Puts lightop into a pretrained language model, checks that it predicts and trains as before, and times the ops.

Without a network it builds a small model of the same kind on the spot.
"""

import copy
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers

import lightop.torch
from lightop._cli import main as lightop_command

MODEL = "distilbert/distilgpt2"
PROMPTS = (
    "The library opens at nine in the morning and closes at",
    "She poured the tea, sat down by the window and began to",
    "The fastest way to learn a language is to",
)
TRAINING_TEXT = (
    "A kernel that reads its input once and writes its output once can go no faster than memory allows. "
    "Fusing dropout, the residual sum and the norm into one kernel saves the trips to memory between them."
)
STEPS = 5
TOLERANCE = 1e-3


@dataclass(frozen=True)
class LanguageModel:
    network: Any
    encode: Callable[[str], list[int]]
    decode: Callable[[list[int]], str]


def load() -> LanguageModel:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        network = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    except OSError as error:
        print(f"Could not load {MODEL} ({str(error).splitlines()[0]})\nUsing a small untrained model instead.")
        config = transformers.GPT2Config(
            vocab_size=128, n_embd=128, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0
        )
        return LanguageModel(
            transformers.GPT2LMHeadModel(config), lambda text: list(text.encode()), lambda ids: bytes(ids).decode()
        )
    print(f"Loaded {MODEL}")
    return LanguageModel(network, tokenizer.encode, tokenizer.decode)


def predict(network: Any, ids: torch.Tensor, count: int = 8) -> tuple[list[int], torch.Tensor]:
    """The likeliest continuation, and the logits along the way."""
    with torch.no_grad():
        for _ in range(count):
            logits = network.eval()(ids).logits
            ids = torch.cat([ids, logits[:, -1:].argmax(-1)], dim=1)
    return ids[0, -count:].tolist(), logits


def train(network: Any, ids: torch.Tensor) -> list[float]:
    torch.manual_seed(0)  # the same dropout for both models
    optimizer = torch.optim.SGD(network.train().parameters(), lr=1e-3)
    losses = []
    for _ in range(STEPS):
        loss = torch.nn.functional.cross_entropy(network(ids).logits[0, :-1], ids[0, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main() -> int:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    has_kernels = lightop.teller.layernorm([None], dtype="float32", device="cuda").supported
    device = "cuda" if has_kernels and torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    model = load()
    stock = model.network.to(device)

    print("\nlightop.torch.optimize(model, verbose=True)")
    fused = lightop.torch.optimize(copy.deepcopy(stock), verbose=True)

    print(f"\nPredictions on the {device.upper()}")
    agree = True
    for prompt in PROMPTS:
        ids = torch.tensor([model.encode(prompt)], device=device)
        (want, want_logits), (got, got_logits) = predict(stock, ids), predict(fused, ids)
        error = ((got_logits - want_logits).abs().max() / want_logits.abs().max()).item()
        agree &= got == want and error < TOLERANCE
        print(f"  {prompt} ...\n    stock    {model.decode(want)!r}")
        print(f"    lightop  {model.decode(got)!r}  (logits differ by {error:.0e})")

    print("\nTraining loss\n  step     stock   lightop")
    ids = torch.tensor([model.encode(TRAINING_TEXT)], device=device)
    for step, (want_loss, got_loss) in enumerate(zip(train(stock, ids), train(fused, ids), strict=True), start=1):
        agree &= abs(got_loss - want_loss) < TOLERANCE * want_loss
        print(f"  {step:4}  {want_loss:8.5f}  {got_loss:8.5f}")
    print("\nThe two models agree.\n" if agree else "\nTHE TWO MODELS DISAGREE.\n", flush=True)

    ops = ["layernorm", "rmsnorm", "ln_dropout", "ln_add_dropout_bias"]
    return lightop_command(["bench", *ops, "--device", device, "--peers", "eager"]) or int(not agree)


if __name__ == "__main__":
    sys.exit(main())
