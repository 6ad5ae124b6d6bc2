"""Entries of transformers' attention and mask interfaces, for one query on a sealed cache.

Each computes what the entry that it replaces would, on lightop's attention, which reads the lengths on the device.
"""

import functools
import inspect
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, masking_utils

from lightop._fuse.layers import original_class
from lightop._ops.attention.payoff import operands_fit
from lightop.torch._rules.band_mask import BandMask
from lightop.torch._rules.transformers_attention import _UNKNOWN_TO_SDPA, EagerAttention, _gives_any, has_stock_sdpa

from .cache import Uncovered
from .sealed import Padding, Sealed, Stored

_PREFIX = "_lightop_cached_"


def switch(config: Any) -> None:
    """Under any other implementation the stock code meets the sealed cache, which ends the dry step."""
    if config._attn_implementation == "eager" or (config._attn_implementation == "sdpa" and has_stock_sdpa()):
        config._attn_implementation = {"": _PREFIX + config._attn_implementation}  # and not its parts'


class Mask(Sealed):
    WHAT = "the attention mask"

    def __init__(self, sizes: tuple[int, int], window: int | None, hidden: Tensor | None) -> None:
        self.sizes, self.window, self.hidden = sizes, window, hidden


def _make_mask(attention_mask: Padding | None, mask_function: Any, **arguments: Any) -> Mask:
    if not isinstance(attention_mask, Padding | None) or arguments.get("use_vmap"):
        raise Uncovered("the model makes a mask of its own")
    sizes, window = (arguments["kv_length"], arguments["kv_offset"]), arguments.get("local_size")
    kept = None if attention_mask is None else attention_mask.kept
    band = masking_utils.causal_mask_function
    band = band if window is None else masking_utils.sliding_window_causal_mask_function(window)
    if kept is None and _is_same_pattern(mask_function, band):
        return Mask(sizes, window, None)
    arguments |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    seen: Any = masking_utils.sdpa_mask(attention_mask=kept, mask_function=mask_function, **arguments)
    return Mask(sizes, None, ~seen)


def _is_same_pattern(given: Any, known: Any) -> bool:
    """transformers builds a pattern from closures over functions and integers."""
    if type(given) is not type(known):
        return False
    if isinstance(known, FunctionType):
        cells = [tuple(cell.cell_contents for cell in each.__closure__ or ()) for each in (given, known)]
        return given.__code__ is known.__code__ and _is_same_pattern(*cells)
    if isinstance(known, tuple):
        return len(given) == len(known) and all(map(_is_same_pattern, given, known))
    return bool(given == known)


def _band(query: Tensor, key: Any, value: Any, mask: Any) -> BandMask:
    if not isinstance(key, Stored) or not isinstance(value, Stored) or key.buffers is not value.buffers:
        raise Uncovered("attention reads other keys or values than the cache's")
    buffers = key.buffers
    if not isinstance(mask, Mask) or mask.sizes != (buffers.slots, buffers.offset):
        raise Uncovered("the model makes a mask of its own")
    if not operands_fit(query, key.tensor, value.tensor, "BHSD", True) or query.shape[2] != 1:
        raise Uncovered("attention broadcasts its operands, or has several queries")
    window = min((each for each in (mask.window, buffers.window) if each is not None), default=None)
    band = BandMask((len(query), 1, 1, buffers.slots), torch.bool, query.device, True, window)
    band.hidden, band.key_lengths = mask.hidden, key.key_lengths
    return band


def _like_sdpa(module: Any, query: Tensor, key: Any, value: Any, attention_mask: Any, **options: Any) -> Any:
    band = _band(query, key, value, attention_mask)
    if _gives_any(options, _UNKNOWN_TO_SDPA):
        raise Uncovered("attention has an option that lightop's lacks")
    return band.attend(
        query, key.tensor, value.tensor, scale=options.get("scaling"), p=options.get("dropout", 0.0)
    ), None


class _Eager(EagerAttention):
    def on_band(self, module: Any, q: Tensor, k: Tensor, v: Tensor, band: BandMask, options: dict[str, Any]) -> Tensor:
        if not self._covers(module, options):
            raise Uncovered("the model's eager attention computes something else than lightop's")
        return self._fused(module, q, k, v, band, options)


_eager_for = functools.cache(_Eager)


def _like_eager(module: Any, query: Tensor, key: Any, value: Any, attention_mask: Any, **options: Any) -> Any:
    band, stock = _band(query, key, value, attention_mask), original_class(module)
    function = inspect.unwrap(stock.forward).__globals__.get("eager_attention_forward")  # type: ignore[attr-defined]
    return _eager_for(function).on_band(module, query, key.tensor, value.tensor, band, options), None


for _name, _function in {"sdpa": _like_sdpa, "eager": _like_eager}.items():
    AttentionInterface.register(_PREFIX + _name, _function)
    masking_utils.AttentionMaskInterface.register(_PREFIX + _name, _make_mask)
