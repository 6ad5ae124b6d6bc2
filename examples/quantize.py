"""Quantises the linear layers of a pretrained language model to w8a8, and compares quality, size and speed.

The text is Python's own language reference, unless --text names a file.
"""

import argparse
import copy
import math
import statistics
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

import lightop.torch

WINDOW, NEW_TOKENS, ROUNDS = 256, 16, 5


def quantize(model: Any) -> int:
    """In place, and returns how many layers. The head stays: it often shares its weight with the embedding."""
    head = model.get_output_embeddings()
    linears = [
        (name, each) for name, each in model.named_modules() if type(each) is torch.nn.Linear and each is not head
    ]
    for name, linear in linears:
        model.set_submodule(name, lightop.torch.nn.W8A8Linear.from_float(linear))
    return len(linears)


def megabytes(model: Any) -> float:
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())) / 1e6


def quality(model: Any, windows: torch.Tensor) -> tuple[float, torch.Tensor]:
    """The perplexity, and the likeliest token at each position."""
    losses, choices = [], []
    for window in windows:
        logits = model(window[None]).logits[0, :-1].float()
        losses.append(torch.nn.functional.cross_entropy(logits, window[1:]).item())
        choices.append(logits.argmax(-1))
    return math.exp(statistics.mean(losses)), torch.cat(choices)


def speed(model: Any, prompt: torch.Tensor) -> list[float]:
    """Tokens a second when reading a prompt, and when writing."""

    def seconds(ids: torch.Tensor, new_tokens: int) -> float:
        started = time.perf_counter()
        model.generate(ids[None], min_new_tokens=new_tokens, max_new_tokens=new_tokens, do_sample=False).cpu()
        return time.perf_counter() - started

    return [len(prompt) / seconds(prompt, 1), NEW_TOKENS / seconds(prompt[:1], NEW_TOKENS)]


@torch.no_grad()
def compare(stock: Any, windows: torch.Tensor) -> None:
    quantized = copy.deepcopy(stock)
    print(f"Quantised {quantize(quantized)} linear layers. Quality is over {windows.numel()} tokens.\n")
    models = stock, quantized
    perplexities, choices = zip(*(quality(model, windows) for model in models), strict=True)
    # They take turns, so that a noisy spell costs both alike.
    rounds = [[speed(model, windows[0]) for model in models] for _ in range(ROUNDS)]
    reading, writing = torch.tensor(rounds).median(0).values.T.tolist()
    rows = {
        "perplexity": perplexities,
        "same next token, %": [100 * (each == choices[0]).float().mean().item() for each in choices],
        "size, MB": list(map(megabytes, models)),
        "prompt, tokens/s": reading,
        "generation, tokens/s": writing,
    }
    print(f"{'':22}{str(stock.dtype).removeprefix('torch.'):>10}{'w8a8':>10}")
    for name, (before, after) in rows.items():
        print(f"{name:22}{before:10.2f}{after:10.2f}")


def main() -> None:
    on_gpu = torch.cuda.is_available() and lightop.teller.layernorm([None], dtype="float32", device="cuda").supported
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--windows", type=int, default=8, help=f"how many runs of {WINDOW} tokens to judge by")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if on_gpu else "cpu")
    arguments = parser.parse_args()

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    dtype = torch.bfloat16 if arguments.device == "cuda" else torch.float32
    try:
        text = arguments.text.read_text() if arguments.text else topics["execmodel"] + topics["types"]
        tokens = transformers.AutoTokenizer.from_pretrained(arguments.model).encode(text)
        model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype)
    except OSError as error:
        parser.exit(1, f"{str(error).splitlines()[0]}\n")
    count = min(arguments.windows, len(tokens) // WINDOW)
    if count < 1:
        parser.error(f"--windows must be at least 1, and the text at least {WINDOW} tokens long")
    print(f"Loaded {arguments.model} on the {arguments.device.upper()}")
    windows = torch.tensor(tokens[: count * WINDOW], device=arguments.device).view(count, WINDOW)
    compare(model.to(arguments.device).eval(), windows)


if __name__ == "__main__":
    main()
