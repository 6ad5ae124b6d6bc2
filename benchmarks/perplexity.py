"""A pretrained language model's perplexity and size under each scheme of `quantize`, as a Markdown table.

The text is Python's own language reference, unless --text names a file.
"""

import argparse
import copy
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import transformers

import lightop.torch

WINDOW = 256


class Setting(NamedTuple):
    scheme: str
    group_size: int | None = None
    head_scheme: str | None = None

    def applied_to(self, stock: Any) -> Any:
        model = lightop.torch.quantize(copy.deepcopy(stock), self.scheme, group_size=self.group_size, verbose=False)
        if self.head_scheme:
            head = lightop.torch.nn.QuantizedLinear.from_float(model.get_output_embeddings(), self.head_scheme)
            model.set_output_embeddings(head)
        return model

    def __str__(self) -> str:
        groups = f", groups of {self.group_size}" if self.group_size else ""
        return self.scheme + groups + (f", {self.head_scheme} head" if self.head_scheme else "")


SETTINGS = (
    Setting("w8a8"),
    Setting("w8a8", head_scheme="w8a8"),
    Setting("fp8"),
    *(Setting(scheme, group_size) for scheme in ("w4a16", "w4a8") for group_size in (128, 32)),
)


@torch.no_grad()
def compare(stock: Any, windows: torch.Tensor) -> None:
    print("| Scheme | Perplexity | Same next token | MB |\n|---|--:|--:|--:|")
    stock_choices = None
    for setting in None, *SETTINGS:
        model = setting.applied_to(stock) if setting else stock
        losses, choices = [], []
        for window in windows:
            logits = model(window[None]).logits[0, :-1].float()
            losses.append(torch.nn.functional.cross_entropy(logits, window[1:]))
            choices.append(logits.argmax(-1))
        stock_choices = torch.cat(choices) if stock_choices is None else stock_choices
        same = (torch.cat(choices) == stock_choices).float().mean()
        size = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())) / 1e6
        name = setting or str(stock.dtype).removeprefix("torch.")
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
