"""Runs a training step of every architecture before and after `optimize`, and counts what is left to PyTorch.

python benchmarks/architectures.py --csv my.csv                      # all that the file does not have yet
python benchmarks/architectures.py --csv my.csv --only 'llama*' bert  # these, again
"""

import argparse
import contextlib
import copy
import csv
import fnmatch
import gc
import importlib.metadata
import os
import random
import re
import signal
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

os.environ["HF_HUB_OFFLINE"] = "1"  # some default configs would fetch another

import numpy as np
import tiny_transformers
import tiny_vision
import torch
import transformers
from torch import Tensor

import lightop.torch

TOLERANCE, MOST_ROUNDING = 1e-3, 0.05
MOST_SECONDS = 60.0  # of the processor, to build a model, and again for each later step
BUILDERS: dict[str, Any] = {
    "transformers": tiny_transformers.candidates,
    "timm": tiny_vision.of_timm,
    "diffusers": tiny_vision.of_diffusers,
}
# Autograd's names. A handwritten norm takes one root, and a handwritten activation has one sigmoid, tanh or erf.
_NORM = re.compile(r"\w*(Layer|Group|Batch|Rms|Vector)Norm\w*|Norm|Rsqrt|Sqrt|Std")
_ACTIVATION = re.compile(
    r"Gelu|Silu|Relu|LeakyRelu|PreluKernel|Elu|Celu|Mish|Glu|Softplus|Hard(swish|sigmoid|tanh)|Sigmoid|Tanh|Erf"
)


class Row(NamedTuple):
    library: str
    version: str
    architecture: str
    outcome: str  # equal, rounding, unstable, differs, raises or unbuilt
    error: str = ""
    norms: int = 0
    norms_left: int = 0
    activations: int = 0
    activations_left: int = 0
    detail: str = ""  # the operators that are left, or the exception


class Step(NamedTuple):
    results: list[Tensor]
    gradients: list[Tensor]
    norms: Counter[str]
    activations: Counter[str]


class TooSlow(BaseException):
    """No `except Exception` stops it, in a model's code or in the search for one that runs."""


@contextlib.contextmanager
def _in_limited_time() -> Iterator[None]:
    def stop(*_: object) -> None:
        raise TooSlow(f"more than {MOST_SECONDS:g} s")

    before = signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS * torch.get_num_threads())
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)


def architectures() -> list[tuple[str, str]]:
    names = {
        "timm": [*tiny_vision.TIMM],
        "diffusers": [*tiny_vision.DIFFUSERS],
        "transformers": tiny_transformers.names(),
    }
    return [(library, name) for library in names for name in names[library]]


def _tensors(output: Any) -> Iterator[Tensor]:
    if isinstance(output, Tensor) and output.requires_grad:
        yield output
    elif isinstance(output, Mapping | tuple | list):
        for part in output.values() if isinstance(output, Mapping) else output:
            yield from _tensors(part)


def _operators(loss: Tensor) -> Counter[str]:
    """PyTorch's own, in the graph that backward walks. One that lightop has taken over is no longer among them."""
    seen: set[Any] = set()
    waiting: list[Any] = [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [source for source, _ in node.next_functions]
    found: Counter[str] = Counter()
    for node in seen:
        if own := re.fullmatch(r"(\w+)Backward\d", node.name()):
            is_root = node.name() == "PowBackward0" and abs(node._saved_exponent) == 0.5
            found["Sqrt" if is_root else own[1]] += 1
    return found


def step(model: Any, batch: dict[str, Any]) -> Step:
    for seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
        seed(0)
    model.zero_grad()
    # Masked logits are infinite, or nearly.
    results = [each.masked_fill(each.abs() > 1e30, 0) for each in _tensors(model(**copy.deepcopy(batch)))]
    generator = torch.Generator().manual_seed(0)
    terms = [(each * torch.randn(each.shape, generator=generator)).sum() for each in results]
    loss = torch.stack(terms).sum()
    operators = _operators(loss)
    loss.backward()  # type: ignore[no-untyped-call]
    gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in model.parameters()]
    norms, activations = (
        Counter({name: count for name, count in sorted(operators.items()) if kind.fullmatch(name)})
        for kind in (_NORM, _ACTIVATION)
    )
    return Step([each.detach() for each in results], gradients, norms, activations)


def distance(actual: Step, expected: Step) -> float:
    """The largest relative error of a tensor. One near zero is measured against a hundredth of the largest."""
    errors = []
    for ours, theirs in ((actual.results, expected.results), (actual.gradients, expected.gradients)):
        sizes = torch.stack([each.norm().double() for each in theirs])
        gaps = torch.stack([(a - b).norm().double() for a, b in zip(ours, theirs, strict=True)])
        errors.append((gaps / sizes.clamp(min=float(sizes.max()) / 100 + 1e-30)).max())
    return float(torch.stack(errors).max())


@torch.no_grad()
def _prepare(model: Any) -> None:
    """Fresh norms and biases are ones and zeros, which would hide a mistake. Fused dropout would draw other masks."""
    model.float().train()
    for parameter in (each for each in model.parameters() if each.is_floating_point()):
        parameter.requires_grad_()
        if parameter.squeeze().dim() <= 1 or not parameter.any():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    for layer in model.modules():
        for name, value in vars(layer).items():
            if type(value) is float and ("drop" in name or (name == "p" and isinstance(layer, torch.nn.Dropout))):
                vars(layer)[name] = 0.0


def _first_that_runs(library: str, name: str) -> tuple[Any, dict[str, Any], Step] | Exception:
    failures: list[Exception] = []
    torch.default_generator.manual_seed(0)
    for candidate in BUILDERS[library](name):
        if isinstance(candidate, Exception):
            failures.append(candidate)
            continue
        model, batches = candidate
        _prepare(model)
        for batch in batches:
            try:
                stock = step(copy.deepcopy(model), batch)
            except Exception as error:
                failures.append(error)
                continue
            if distance(stock, stock) == 0:
                return model, batch, stock
            failures.append(ValueError("the stock model's results are not finite"))
    failures.sort(key=lambda failure: isinstance(failure, tiny_transformers.TooLarge))
    return failures[0] if failures else ValueError("its inputs are of no usual kind")


def _padded(model: Any, batch: dict[str, Any]) -> tuple[dict[str, Any], Step] | None:
    """With one row padded on each side, if the stock model takes that. On the left, a causal query sees no key."""
    if "input_ids" not in batch:
        return None
    mask = torch.ones_like(batch["input_ids"])
    mask[0, -3:] = mask[1, :5] = 0
    batch = batch | {"attention_mask": mask}
    try:
        with _in_limited_time():
            stock = step(copy.deepcopy(model), batch)
    except (Exception, TooSlow):
        return None
    return (batch, stock) if distance(stock, stock) == 0 else None


def _is_rounding(model: Any, batch: dict[str, Any], stock: Step, error: float) -> bool:
    """Whether the stock model moves as far when its weights change in their last bits, as one with many ReLUs may."""
    for seed in range(3):
        nudged, generator = copy.deepcopy(model), torch.Generator().manual_seed(seed)
        for parameter in (each for each in nudged.parameters() if each.is_floating_point()):
            parameter.data *= 1 + 2e-7 * torch.randn(parameter.shape, generator=generator)
        if error <= 3 * distance(step(nudged, batch), stock):
            return True
    return False


def _summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {re.sub(r'[(]?(https?:)?/[^ ]+/[^ ]+', '', ' '.join(str(error).split()))}"[:100]


def survey(library: str, name: str) -> Row:
    key = library, importlib.metadata.version(library), name
    try:
        with _in_limited_time():
            found: tuple[Any, dict[str, Any], Step] | BaseException = _first_that_runs(library, name)
    except TooSlow as failure:
        found = failure
    if isinstance(found, BaseException):
        return Row(*key, "unbuilt", detail=_summary(found))
    model, batch, stock = found
    cases, steps = [(batch, stock), *filter(None, [_padded(model, batch)])], []
    try:
        for inputs, _ in cases:
            with _in_limited_time():
                steps.append(step(lightop.torch.optimize(copy.deepcopy(model)), inputs))
        errors = [distance(got, want) for got, (_, want) in zip(steps, cases, strict=True)]
    except (Exception, TooSlow) as failure:
        return Row(*key, "raises", detail=_summary(failure))
    fused, error = steps[0], float(np.max(errors))  # which keeps a NaN
    if error <= TOLERANCE:
        outcome = "equal"
    elif all(own <= TOLERANCE or _is_rounding(model, *case, own) for case, own in zip(cases, errors, strict=True)):
        outcome = "rounding" if error <= MOST_ROUNDING else "unstable"
    else:
        outcome = "differs"
    counts = stock.norms.total(), fused.norms.total(), stock.activations.total(), fused.activations.total()
    left = " ".join(f"{operator}:{count}" for operator, count in (fused.norms + fused.activations).items())
    return Row(*key, outcome, f"{error:.0e}", *counts, left)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--csv", type=Path, required=True, help="is rewritten after each architecture")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="names or patterns")
    options = parser.parse_args(arguments)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)  # type: ignore[no-untyped-call]
    lines = options.csv.read_text().splitlines()[1:] if options.csv.exists() else []
    rows: dict[tuple[str, ...], Sequence[Any]] = {tuple(row[:3]): row for row in csv.reader(lines)}
    done = {(library, name) for library, _, name in rows}
    for library, name in architectures():
        if any(fnmatch.fnmatch(name, each) for each in options.only) if options.only else (library, name) not in done:
            row = survey(library, name)
            rows[row[:3]] = row
            print(*row[2:], flush=True)
            with options.csv.open("w") as file:
                csv.writer(file, lineterminator="\n").writerows([Row._fields, *(rows[key] for key in sorted(rows))])
            gc.collect()
            gc.freeze()  # or each collection would walk every module that has been imported


if __name__ == "__main__":
    main()
