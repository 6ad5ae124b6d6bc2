"""An attention mask of transformers', held as what it is made from, in memory that is linear in the length."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils._pytree import tree_map
from transformers.utils.import_utils import is_tracing

from lightop._ops.attention.formula import outside_band
from lightop.torch import functional
from lightop.torch._backend import stock

from .common.joined import attend

# Packed samples are counted and measured in powers of two from here, so that a compiled layer meets few sizes.
_LEAST_SAMPLES = 8


class BandMask:
    """Stands for a tensor [B, 1, Sq, Sk]: boolean where True keeps a key, or a float to add to the scores.

    Code that uses it as a tensor gets that tensor, which is made only then.
    """

    def __init__(
        self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, causal: bool, window: int | None
    ) -> None:
        self.shape, self.dtype, self.device, self.causal, self.window = torch.Size(shape), dtype, device, causal, window
        self.hidden: Tensor | None = None  # as `masked_out`
        self.key_lengths: Tensor | None = None
        self.samples: Tensor | None = None  # [B, S], the same for the tokens of one packed sample
        self.starts: Tensor | None = None  # theirs, with the rows of the batch end to end
        self.longest = 0
        self.may_be_blind = False  # whether some query may see no key
        self._dense: Tensor | None = None

    @property
    def is_plain(self) -> bool:
        """Whether it says nothing that the flag `is_causal` could not."""
        is_bare = self.window is None and self.hidden is None and self.key_lengths is None and self.samples is None
        return is_bare and (not self.causal or self.shape[2] == 1 or self.shape[2] == self.shape[3])

    def pack(self, is_first: Tensor) -> None:
        """`is_first` [B, S] marks the first token of each sample."""
        samples = is_first.cumsum(1)
        if is_tracing(samples):  # a graph cannot count the samples, and the kernels skip the tiles that this hides
            self.hidden = samples[:, None, :, None] != samples[:, None, None, :]
            return
        starts = [*is_first.flatten().nonzero().flatten().tolist(), is_first.numel()]
        if len(starts) - 1 == len(is_first):
            return
        longest = max(map(operator.sub, starts[1:], starts))
        starts += starts[-1:] * (max(_power_of_two(len(starts) - 1), _LEAST_SAMPLES) + 1 - len(starts))
        self.samples, self.longest = samples, min(_power_of_two(longest), self.shape[2])
        self.starts = torch.tensor(starts, dtype=torch.int32, device=self.device)

    def note_blind_queries(self) -> None:
        if self.hidden is None or self.hidden.shape[2] > 1:  # a packed token sees itself
            return
        if is_tracing(self.hidden):
            self.may_be_blind = True
            return
        batch, _, queries, keys = self.shape
        kept_before = torch.nn.functional.pad((~self.hidden[:, 0, 0]).cumsum(1), (1, 0))
        ends = keys if self.key_lengths is None else self.key_lengths[:, None]
        own, reach = torch.arange(-queries, 0, device=self.device) + ends, self.window or queries + keys
        edges = own - reach + 1, own + (1 if self.causal else reach)
        first, end = (kept_before.gather(1, edge.clamp(0, keys).expand(batch, -1)) for edge in edges)
        self.may_be_blind = bool((first == end).any())

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        """From [B, H, S, D] to [B, S, H, D]."""
        options |= {"causal": self.causal, "window": self.window}
        if self.starts is None:
            return attend(q, k, v, masked_out=self.hidden, key_lengths=self.key_lengths, **options)
        tokens, starts = [each.transpose(1, 2).flatten(0, 1) for each in (q, k, v)], self.starts
        options |= {"max_q": self.longest, "max_k": self.longest}
        y = functional.attention_varlen(tokens[0], tokens[1], tokens[2], starts, starts, **options)
        return y.unflatten(0, (q.shape[0], q.shape[2]))

    def dense(self) -> Tensor:
        if self._dense is not None:
            return self._dense
        _, _, queries, keys = self.shape
        ends = keys if self.key_lengths is None else self.key_lengths.view(-1, 1, 1, 1)
        hidden = outside_band(stock, queries, keys, ends - queries, ends, self.causal, self.window, self)
        hidden = hidden if self.hidden is None else hidden | self.hidden
        if self.samples is not None:
            hidden = hidden | (self.samples[:, None, :, None] != self.samples[:, None, None, :])
        hidden = hidden.expand(self.shape)
        if self.dtype == torch.bool:
            dense: Tensor = ~hidden
        else:
            dense = torch.where(hidden, torch.finfo(self.dtype).min, hidden.new_zeros((), dtype=self.dtype))
        if not is_compiling():  # which allows a checkpointed layer no side effect
            self._dense = dense
        return dense

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        return function(*tree_map(as_tensor, arguments), **tree_map(as_tensor, options or {}))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.dense(), name)

    def __len__(self) -> int:
        return self.shape[0]


def as_tensor(mask: Any) -> Any:
    return mask.dense() if isinstance(mask, BandMask) else mask


def _power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def _on_tensors(name: str) -> Callable[..., Any]:
    return lambda mask, *others: getattr(mask.dense(), name)(*[as_tensor(other) for other in others])


_REFLECTED = ("add", "sub", "mul", "truediv", "and", "or", "xor")
for _name in (
    "getitem",
    "invert",
    "neg",
    "eq",
    "ne",
    "lt",
    "le",
    "gt",
    "ge",
    *_REFLECTED,
    *(f"r{n}" for n in _REFLECTED),
):
    setattr(BandMask, f"__{_name}__", _on_tensors(f"__{_name}__"))
