"""Attention without a bias, against what PyTorch offers for each mask. All tensors are BSHD, as projections leave them.

On Hopper, PyTorch's default SDPA is cuDNN. flex_attention is timed with --compile.
"""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

from lightop._tools.bench.host import Host, Step
from lightop._tools.bench.runner import Contest, Entrant

Attend = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], Any]
CHECKED_QUERIES = 64
REST_SECONDS = 0.1  # sustained products make the card throttle


@dataclass(frozen=True)
class Problem:
    batch: int
    heads: int
    kv_heads: int
    keys: int
    depth: int
    causal: bool = False
    decodes: bool = False  # has one query
    window: int | None = None
    lengths: tuple[int, ...] = ()  # of each padded sample's keys
    packed: tuple[int, ...] = ()  # the lengths of the samples in the one row of the batch

    @property
    def queries(self) -> int:
        return 1 if self.decodes else self.keys

    @property
    def needs_mask(self) -> bool:
        return bool(self.window or self.lengths or self.packed)

    def __str__(self) -> str:
        heads = self.heads if self.heads == self.kv_heads else f"{self.heads}/{self.kv_heads}"
        return f"{self.batch}x{heads}x{self.keys}x{self.depth}" + " causal" * self.causal


class Contenders:
    """Each gives a function of q, k and v, or None where it cannot run the problem."""

    def __init__(self, host: Host, problem: Problem) -> None:
        self.host, self.problem = host, problem
        self.lengths = self.integers(problem.lengths or (problem.keys,) * problem.batch)
        self.starts = self.integers((0, *itertools.accumulate(problem.packed)))
        self.owners = torch.bucketize(self.integers(range(problem.keys)), self.starts, right=True)

    def integers(self, values: Any) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.host.device)

    def sees(self, sample: Any, _head: Any, query: Any, key: Any) -> Any:
        problem = self.problem
        seen = key <= query if problem.causal else key >= 0
        seen = seen & (query - key < problem.window) if problem.window else seen
        seen = seen & (key < self.lengths[sample]) if problem.lengths else seen
        return seen & (self.owners[query] == self.owners[key]) if problem.packed else seen

    def dense_mask(self) -> torch.Tensor:
        samples, positions = self.integers(range(self.problem.batch)), self.integers(range(self.problem.keys))
        seen: torch.Tensor = self.sees(samples[:, None, None, None], None, positions[:, None], positions)
        return seen

    def lightop(self) -> Attend:
        problem, api, starts = self.problem, self.host.api, self.starts
        if problem.packed:
            longest = max(problem.packed)
            attend = functools.partial(api.attention_varlen, max_q=longest, max_k=longest, causal=problem.causal)
            return lambda q, k, v: attend(q.squeeze(0), k.squeeze(0), v.squeeze(0), starts, starts).unsqueeze(0)
        lengths = self.lengths if problem.lengths else None
        return functools.partial(
            api.attention, layout="BSHD", causal=problem.causal, window=problem.window, key_lengths=lengths
        )

    def sdpa(self) -> Attend:
        mask = {"attn_mask": self.dense_mask()} if self.problem.needs_mask else {"is_causal": self.problem.causal}
        return heads_first(functools.partial(scaled_dot_product_attention, enable_gqa=True, **mask))

    def flex(self) -> Attend | None:
        problem = self.problem
        if not (problem.needs_mask and self.host.compiles):
            return None

        def sees(sample: Any, head: Any, query: Any, key: Any) -> Any:  # it takes no bound method
            return self.sees(sample, head, query, key)

        blocks = create_block_mask(sees, problem.batch, None, problem.keys, problem.keys, self.host.device)
        compiled = torch.compile(flex_attention, dynamic=False)
        return heads_first(functools.partial(compiled, block_mask=blocks, enable_gqa=True))

    def varlen_attn(self) -> Attend | None:
        """A padded batch would first have to be packed."""
        problem = self.problem
        if self.host.device != "cuda" or not (problem.window or problem.packed):
            return None
        starts = self.starts if problem.packed else self.integers(range(problem.batch + 1)) * problem.keys
        longest, reach = max(problem.packed or [problem.keys]), (problem.window or 0) - 1
        options: dict[str, Any] = {"window_size": (reach, 0 if problem.causal else reach)}
        if "enable_gqa" in inspect.signature(varlen_attn).parameters:  # PyTorch 2.11 takes grouped heads unasked
            options["enable_gqa"] = True

        def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Any:
            flat_q, flat_k, flat_v = (tensor.flatten(0, 1) for tensor in (q, k, v))
            y: Any = varlen_attn(flat_q, flat_k, flat_v, starts, starts, longest, longest, **options)
            return y.view(q.shape)

        return attend

    def exact(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        """Of the last queries of the last sample's first head."""
        problem = self.problem
        keys = self.integers(range(problem.keys))
        seen = self.sees(problem.batch - 1, None, keys[-problem.queries :][-CHECKED_QUERIES:, None], keys)
        scores = q[-1, -CHECKED_QUERIES:, 0].double() @ k[-1, :, 0].double().T * problem.depth**-0.5
        return scores.masked_fill(~seen, -torch.inf).softmax(-1) @ v[-1, :, 0].double()


def heads_first(attend: Attend) -> Attend:
    return lambda q, k, v: attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2)


def contest(host: Host, kind: str, problem: Problem, trains: bool) -> Contest:
    def entrants() -> list[Entrant]:
        dtype, contenders = getattr(torch, host.usual_dtype), Contenders(host, problem)
        q, grad_y = (host.random((problem.batch, problem.queries, problem.heads, problem.depth), dtype) for _ in "qy")
        k, v = (host.random((problem.batch, problem.keys, problem.kv_heads, problem.depth), dtype) for _ in "kv")
        exact, operands = contenders.exact(q, k, v), [tensor.requires_grad_(trains) for tensor in (q, k, v)]
        floor = 2 * (q.nbytes + k.nbytes) * (3 if trains else 1)

        def entrant(name: str, attend: Attend) -> Entrant:
            error = (attend(*operands).detach()[-1, -CHECKED_QUERIES:, 0] - exact).abs().max() / exact.abs().max()
            forward: Step = functools.partial(attend, *operands)
            step = (lambda: torch.autograd.grad(forward(), operands, grad_y)) if trains else forward
            return Entrant(name, step, error.item(), floor)

        offers = {name: getattr(contenders, name)() for name in ("lightop", "sdpa", "flex", "varlen_attn")}
        return [entrant(name, attend) for name, attend in offers.items() if attend]

    label = f"attention {kind}" + " with backward" * trains
    return Contest(label, str(problem), host.usual_dtype, entrants, rest_seconds=0 if problem.decodes else REST_SECONDS)


def attention(host: Host) -> Iterator[Contest]:
    tokens, width = 16384, 2048  # in every problem of the sweep
    for depth, keys, causal in itertools.product((64, 128, 256), (1024, 4096, 16384), (False, True)):
        heads = width // depth
        problem = Problem(tokens // keys, heads, heads // 4 if causal else heads, keys, depth, causal)
        yield from (contest(host, "plain", problem, trains) for trains in (False, True))

    for problem in Problem(64, 12, 12, 197, 64), Problem(32, 16, 16, 257, 80), Problem(128, 12, 12, 77, 64, True):
        yield contest(host, "short", problem, True)

    yield contest(host, "window of 1024", Problem(2, 32, 8, 8192, 128, True, window=1024), True)
    samples = (700, 150, 2100, 420, 1024, 64, 980, 1530, 310, 914) * 2
    yield contest(host, "packed", Problem(1, 32, 8, sum(samples), 128, True, packed=samples), True)
    for batch, heads, keys, depth in (32, 12, 512, 64), (8, 16, 2048, 128):
        lengths = tuple(keys - 2 * keys * sample // (3 * (batch - 1)) for sample in range(batch))
        yield contest(host, "a third padding", Problem(batch, heads, heads, keys, depth, lengths=lengths), True)

    for batch, keys in itertools.product((1, 8, 64), (1024, 8192, 32768)):
        yield contest(host, "decode", Problem(batch, 32, 8, keys, 128, decodes=True), False)
