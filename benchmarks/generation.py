"""Times generation at batch 1, beside `model.generate`, its compiled form and llama.cpp.

The models have published configurations and random weights. Each row has a process of its own, so that its first call
pays all that a user's would. docs/generation.md has the method.
"""

import argparse
import csv
import fnmatch
import functools
import multiprocessing
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import llama_cpp_peer
import torch
import transformers
from run import positive
from transformers.initialization import no_init_weights

from lightop import __version__
from lightop._core.table import aligned
from lightop._tools.bench.host import Host, make_host
from lightop._tools.bench.report import require_folder

_SIZES = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
_EXPERTS = {"moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8, "head_dim": 128}
MODELS: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "Llama-1B": ("llama", (128256, 2048, 8192, 16, 32), {"num_key_value_heads": 8, "tie_word_embeddings": True}),
    "Llama-8B": ("llama", (128256, 4096, 14336, 32, 32), {"num_key_value_heads": 8}),
    "Qwen3-30B-A3B": ("qwen3_moe", (151936, 2048, 6144, 48, 32), {"num_key_value_heads": 4, **_EXPERTS}),
    # A quarter of its layers, which compile in a minute.
    "Qwen3-30B-A3B-12": ("qwen3_moe", (151936, 2048, 6144, 12, 32), {"num_key_value_heads": 4, **_EXPERTS}),
    "Tiny": ("llama", (512, 256, 512, 2, 4), {"num_key_value_heads": 2, "tie_word_embeddings": True}),
}
DEFAULT_MODELS = {"cuda": ["Llama-1B", "Llama-8B", "Qwen3-30B-A3B"], "cpu": ["Llama-1B"]}
# Each contender's weights: a float dtype, perhaps a scheme for the layers that `quantize` takes, and one for the head.
WEIGHTS = {
    "cuda": {"stock": ["bfloat16"], "compiled": ["bfloat16"], "lightop": ["bfloat16", "bfloat16+w4a16"]},
    "cpu": {
        "stock": ["float32"],
        "lightop": ["float32", "float32+w4a16", "bfloat16+w4a16", "float32+w4a16+w8a8", "float32+w4a8+w8a8"],
        "llama.cpp": ["Q4_0"],
    },
}
_SETTLING_TOKENS = 4  # lightop has captured its graph by then
_NOISE_ELEMENTS = 1_000_003


class Row(NamedTuple):
    model: str
    weights: str
    contender: str
    token_ms: float
    reading_ms: float | None = None  # of the weights that a token needs, at the speed of a copy
    call_s: float | None = None
    first_call_s: float | None = None


class Clock:
    """A streamer that notes when each token reaches the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass

    def seconds_a_token(self) -> float:
        settled = self.times[_SETTLING_TOKENS:]
        return (settled[-1] - settled[0]) / (len(settled) - 1)


def config_of(name: str) -> Any:
    kind, sizes, others = MODELS[name]
    settings = dict(zip(_SIZES, sizes, strict=True)) | others
    return transformers.AutoConfig.for_model(kind, **settings, max_position_embeddings=1 << 17, eos_token_id=2)


@torch.no_grad()
def random_model(name: str, weights: str, host: Host) -> Any:
    dtype, scheme, head_scheme = [*weights.split("+"), "", ""][:3]
    host.seed(0)
    with torch.device(host.device), no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(config_of(name), dtype=getattr(torch, dtype)).eval()
    model.tie_weights()
    for matrix in (each for each in model.parameters() if each.ndim > 1):
        noise = torch.randn(_NOISE_ELEMENTS, device=host.device) * 0.02  # drawing billions takes a CPU minutes
        for part in matrix.view(-1).split(_NOISE_ELEMENTS):
            part.copy_(noise[: len(part)])
    if head_scheme:
        model.lm_head = host.api.nn.QuantizedLinear.from_float(model.lm_head, head_scheme)
    return host.api.quantize(model, scheme, verbose=False) if scheme else model


def bytes_a_token(model: Any) -> float:
    """The embedding is read only if it is the head too, and of the experts only those that a token chooses."""
    config, tensors = model.config, model.state_dict()
    share = config.num_experts_per_tok / config.num_experts if hasattr(config, "num_experts") else 1
    read = {name: each.nbytes for name, each in tensors.items() if "embed_tokens" not in name}
    return float(sum(size * (share if ".experts." in name else 1) for name, size in read.items()))


def measure(name: str, weights: str, contender: str, options: argparse.Namespace) -> Row:
    if contender == "llama.cpp":
        seconds = llama_cpp_peer.seconds_a_token(config_of(name), options.prompt, options.tokens, options.threads)
        return Row(name, weights, contender, round(seconds * 1e3, 2))
    host = make_host("torch", options.device, options.threads)
    speed, model = host.bytes_per_second, random_model(name, weights, host)
    ids = torch.randint(5, model.config.vocab_size, (1, options.prompt), device=host.device)
    settings = {"max_new_tokens": options.tokens, "min_new_tokens": options.tokens, "do_sample": False}
    settings |= {"pad_token_id": 0} | ({"cache_implementation": "static"} if contender == "compiled" else {})
    generate = functools.partial(host.api.generate, model) if contender == "lightop" else model.generate
    calls, tokens = [], []
    for _ in range(1 + options.rounds):
        clock = Clock()
        calls.append(host.mean_seconds(functools.partial(generate, ids, streamer=clock, **settings), 1))
        tokens.append(clock.seconds_a_token())
    figures = statistics.median(tokens[1:]) * 1e3, bytes_a_token(model) / speed * 1e3, statistics.median(calls[1:])
    return Row(name, weights, contender, *(round(each, 2) for each in (*figures, calls[0])))


def table(rows: Sequence[Row]) -> str:
    stock = {row.model: row.token_ms for row in rows if row.contender == "stock"}
    lines = [["model", "weights", "", "ms a token", "reading ms", "call s", "first call s", "speed-up"]]
    for row in rows:
        speed_up = f"{stock[row.model] / row.token_ms:.2f}" if row.model in stock else None
        lines.append(["" if cell is None else str(cell) for cell in (*row, speed_up)])
    return aligned(lines, text_columns=3)


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add, contenders = parser.add_argument, sorted({name for each in WEIGHTS.values() for name in each})
    names = ", ".join(MODELS)
    add("--only", nargs="+", metavar="PATTERN", help=f"rows whose model, alone or with its weights, matches: {names}")
    add("--contenders", nargs="+", choices=contenders, default=contenders, help="default: all that the device has")
    add("--device", choices=("cpu", "cuda"), help="default: cuda if there is one")
    add("--threads", type=positive, default=2, help="CPU threads")
    add("--prompt", type=positive, default=512, help="its length in tokens")
    add("--tokens", type=positive, default=128, help="how many each call generates")
    add("--rounds", type=positive, default=3, help="how many later calls each median is taken over")
    add("--csv", type=Path, metavar="FILE", help="also write the rows there")
    return parser


def entries(options: argparse.Namespace, device: str) -> list[tuple[str, str, str]]:
    def is_wanted(*spellings: str) -> bool:
        patterns = options.only or DEFAULT_MODELS[device]
        return any(fnmatch.fnmatchcase(each.lower(), pattern.lower()) for each in spellings for pattern in patterns)

    contenders = [each for each in WEIGHTS[device] if each in options.contenders]
    if "llama.cpp" in contenders and not llama_cpp_peer.is_installed():
        print("llama.cpp is left out: it needs llama-bench on the PATH, and the package gguf")
        contenders.remove("llama.cpp")
    rows = [(name, weights, each) for name in MODELS for each in contenders for weights in WEIGHTS[device][each]]
    rows = [(name, weights, each) for name, weights, each in rows if each != "llama.cpp" or MODELS[name][0] == "llama"]
    return [(name, weights, each) for name, weights, each in rows if is_wanted(name, f"{name} {weights}")]


def run(options: argparse.Namespace) -> None:
    if options.tokens <= _SETTLING_TOKENS:
        raise ValueError(f"--tokens must be more than {_SETTLING_TOKENS}")
    if options.csv:
        require_folder(options.csv)
    host, rows = make_host("torch", options.device, options.threads), []
    if not (wanted := entries(options, host.device)):
        raise ValueError("no row matches --only and --contenders on this device")
    versions = f"lightop {__version__}, torch {torch.__version__}, transformers {transformers.__version__}"
    where = host.device_name(), versions
    for entry in wanted:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            job = process.submit(measure, *entry, options)
            if (error := job.exception()) is not None:
                print(f"{' '.join(entry)} failed: {error!r}", flush=True)
                continue
        rows.append(job.result())
        if options.csv:  # at once, so that a run that is stopped keeps what it has timed
            with options.csv.open("w", newline="") as file:
                lines = [(*Row._fields, "device", "versions"), *((*row, *where) for row in rows)]
                csv.writer(file, lineterminator="\n").writerows(lines)
    print(f"{options.tokens} tokens after {options.prompt}, on {where[0]} ({versions})\n{table(rows)}")
    if len(rows) < len(wanted):
        raise ValueError(f"{len(wanted) - len(rows)} of the {len(wanted)} rows failed")


if __name__ == "__main__":
    try:
        run(parser().parse_args())
    except ValueError as error:
        raise SystemExit(f"generation.py: {error}") from None
