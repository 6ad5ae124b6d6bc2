"""transformers' processors for a least length, which mark the ending tokens anew in eight launches at every step."""

import inspect
import math
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, MinLengthLogitsProcessor, MinNewTokensLengthLogitsProcessor

from .user_code import is_users

_LEAST_LENGTHS = {
    MinLengthLogitsProcessor: lambda stock: stock.min_length,
    MinNewTokensLengthLogitsProcessor: lambda stock: stock.prompt_length_to_skip + stock.min_new_tokens,
}


class _Minimum:
    def __init__(self, stock: Any) -> None:
        self._stock = stock
        self._marked: tuple[Tensor, Tensor] | None = None  # the ending tokens, and their mask

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if input_ids.shape[-1] >= _LEAST_LENGTHS[type(self._stock)](self._stock):
            return scores.clone()
        if self._marked is None or self._marked[0] is not self._stock.eos_token_id:
            ends = self._stock.eos_token_id
            self._marked = ends, torch.isin(torch.arange(scores.shape[-1], device=scores.device), ends)
        return scores.masked_fill(self._marked[1], -math.inf)


def with_quick_minimums(processors: Any) -> Any:
    """A list that computes the same."""
    calls = [inspect.getattr_static(each, "__call__") for each in (processors, *processors)]
    if type(processors) is not LogitsProcessorList or any(map(is_users, calls)):
        return processors
    return LogitsProcessorList(_Minimum(each) if type(each) in _LEAST_LENGTHS else each for each in processors)
