"""Runs a tiny layer in its stock and its fused form, on the CPU, and leaves no trace of it."""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import module as _module

from lightop._fuse.proof import DIFFERS

_TOLERANCE = 1e-4  # of the largest element


@dataclass(frozen=True)
class Case:
    layer: Any
    run: Callable[[Any], Tensor]


def call(layer: Any, *arguments: Any, **options: Any) -> Case:
    """Of a result with several parts, the first is compared."""

    def run(layer: Any) -> Any:
        y = layer(*arguments, **options)
        return y if isinstance(y, Tensor) else y[0]

    return Case(layer, run)


def noise(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float32, requires_grad=True)


def image(*shape: int) -> Tensor:
    """Channels last."""
    return noise(shape[0], *shape[2:], shape[1]).movedim(-1, 1)


def difference(cases: Callable[[], Iterable[Case]], fuse: Callable[[Any], None]) -> str | None:
    return None if in_isolation(lambda: all(_agrees(case, fuse) for case in cases())) else DIFFERS


def in_isolation(probe: Callable[[], bool]) -> bool:
    # A new thread is outside the caller's autocast, inference mode, default device and tracers.
    with ThreadPoolExecutor(1) as thread, torch.random.fork_rng(devices=[]), _without_global_hooks():
        torch.default_generator.manual_seed(0)
        return thread.submit(probe).result()


def _agrees(case: Case, fuse: Callable[[Any], None]) -> bool:
    for layer in case.layer.modules():
        for name, parameter in layer._parameters.items():
            if parameter is not None:  # a norm's ones and a bias's zeros would hide a mistake
                scale = parameter.shape[1:].numel() ** -0.5
                layer._parameters[name] = torch.nn.Parameter(noise(*parameter.shape).detach() * scale)
    want = case.run(case.layer.float())
    fuse(case.layer)
    got = case.run(case.layer)
    is_close = got.shape == want.shape and bool((got - want).abs().max() <= _TOLERANCE * want.abs().max())
    return is_close and got.dtype == want.dtype and _leaves(got) == _leaves(want)


def _leaves(y: Tensor) -> set[int]:
    """The tensors that backward would reach. Running it starts autograd's threads, after which no fork could train."""
    seen: set[Any] = set()
    waiting: list[Any] = [y.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return {id(node.variable) for node in seen if hasattr(node, "variable")}


@contextlib.contextmanager
def _without_global_hooks() -> Iterator[None]:
    """Their tables are set aside and not emptied, since a probe may run while PyTorch goes through one."""
    tables = {name: table for name, table in vars(_module).items() if re.fullmatch("_global_.*_hooks", name)}
    vars(_module).update({name: type(table)() for name, table in tables.items()})
    try:
        yield
    finally:
        vars(_module).update(tables)
