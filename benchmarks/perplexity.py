"""A pretrained language model's perplexity and size under each scheme of `quantize`, as a Markdown table.

The text is Python's own language reference, unless --text names a file.
"""

import argparse
import copy
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

import lightop.torch

WINDOW = 256
SCHEMES = (("w8a8", None), ("fp8", None), ("w4a16", 128), ("w4a16", 32), ("w4a8", 128), ("w4a8", 32))


@torch.no_grad()
def compare(stock: Any, windows: torch.Tensor) -> None:
    print("| Scheme | Perplexity | Same next token | MB |\n|---|--:|--:|--:|")
    stock_choices = None
    for scheme, group_size in (None, None), *SCHEMES:
        model = (
            lightop.torch.quantize(copy.deepcopy(stock), scheme, group_size=group_size, verbose=False)
            if scheme
            else stock
        )
        losses, choices = [], []
        for window in windows:
            logits = model(window[None]).logits[0, :-1].float()
            losses.append(torch.nn.functional.cross_entropy(logits, window[1:]))
            choices.append(logits.argmax(-1))
        stock_choices = torch.cat(choices) if stock_choices is None else stock_choices
        same = (torch.cat(choices) == stock_choices).float().mean()
        size = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())) / 1e6
        name = (scheme or str(stock.dtype).removeprefix("torch.")) + (f", groups of {group_size}" if group_size else "")
        print(f"| {name} | {torch.stack(losses).mean().exp():.2f} | {same:.0%} | {size:.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--windows", type=int, default=8, help=f"how many runs of {WINDOW} tokens to judge by")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="cuda runs in bfloat16")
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
    windows = torch.tensor(tokens[: count * WINDOW], device=arguments.device).view(count, WINDOW)
    compare(model.to(arguments.device).eval(), windows)


if __name__ == "__main__":
    main()
