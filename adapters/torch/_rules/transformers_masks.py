"""Stands in for the functions with which a model of transformers' makes its masks, and gives a `BandMask`.

The stock function still works out the lengths, the offsets and the packing. It is shown a configuration that names
lightop's entry in the mask interface, so the model's own configuration never changes.
"""

import ast
import functools
import inspect
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, masking_utils

from lightop._fuse import source
from lightop._fuse.layers import original_class
from lightop._fuse.rules import RULE
from lightop._ops.attention.payoff import Payoff

from .band_mask import BandMask, as_tensor
from .common.probes import in_isolation
from .common.support import has_kernels
from .transformers_attention import IMPLEMENTATION, Configured, has_stock_sdpa

# Whether each is causal.
MAKERS = {
    "create_causal_mask": True,
    "create_sliding_window_causal_mask": True,
    "create_bidirectional_mask": False,
    "create_bidirectional_sliding_window_mask": False,
}
# Any other, such as a function to overlay, may change the pattern.
_KNOWN_OPTIONS = frozenset(
    {"config", "inputs_embeds", "attention_mask", "cache", "past_key_values", "position_ids", "layer_idx"}
    | {"encoder_hidden_states", "allow_is_causal_skip", "allow_is_bidirectional_skip"}
)
_INTERFACES = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS
_STOCK_INTERFACES = {"sdpa": masking_utils.sdpa_mask, "eager": masking_utils.eager_mask}
_USUAL_DEPTH = 64  # a layer with a head size that has no fast kernel makes the dense mask


class MaskMaker:
    def __init__(self, stock: Any, replaces_eager: bool) -> None:
        self._stock, self._causal, self._replaces_eager = stock, MAKERS[stock.__name__], replaces_eager
        self._names = tuple(inspect.signature(stock).parameters)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        named = dict(zip(self._names, arguments, strict=False)) | options
        return self.banded(named) if self._pays(named) else self._stock(*arguments, **options)

    def banded(self, named: dict[str, Any]) -> Any:
        config = named["config"]
        may_pack = named.get("position_ids") is not None and named.get("attention_mask") is None
        may_pack = may_pack and named.get("cache") is None and named.get("past_key_values") is None
        request = _Request(config, self._causal and getattr(config, "is_causal", True), may_pack)
        return self._stock(**named | {"config": request})

    def _pays(self, named: dict[str, Any]) -> bool:
        x, implementation = named.get("inputs_embeds"), getattr(named.get("config"), "_attn_implementation", None)
        if not (self._replaces_eager if implementation == "eager" else implementation == "sdpa" and has_stock_sdpa()):
            return False
        if not isinstance(x, Tensor) or not has_kernels(x):
            return False
        if any([value is not None and name not in _KNOWN_OPTIONS for name, value in named.items()]):
            return False
        payoff, length = Payoff(x, _USUAL_DEPTH, _USUAL_DEPTH, False), x.shape[1]
        if implementation == "eager":
            return _is_stock_interface("eager") and payoff.beats_softmax(x.shape[0], -1, length, -1)
        return _is_stock_interface("sdpa") and payoff.beats_fused_kernel(length, -1, True)


def _is_stock_interface(implementation: str) -> bool:
    return _INTERFACES[implementation] is _STOCK_INTERFACES[implementation]


class _Request(Configured):
    def __init__(self, config: Any, causal: bool, may_pack: bool) -> None:
        super().__init__(config)
        self.wants_causal, self.may_pack = causal, may_pack


def _every_key(sample: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    return key >= 0


def _band_mask(config: _Request, **arguments: Any) -> Any:
    """An entry of the mask interface."""
    implementation, causal = config.stock_config._attn_implementation, config.wants_causal
    batch, queries, keys = arguments["batch_size"], arguments["q_length"], arguments["kv_length"]
    reach, device = arguments.get("local_size"), arguments["device"]
    end = arguments["q_offset"] + queries - arguments["kv_offset"] if causal or reach is not None else keys
    is_at_end = not isinstance(end, Tensor) and end == keys
    if not is_at_end and not (causal and (isinstance(end, Tensor) or 0 <= end < keys)):
        return _STOCK_INTERFACES[implementation](config=config.stock_config, **arguments)

    # With a pattern that keeps every key, the stock code gives the padding alone, or None where it needs no mask.
    is_eager, skips = implementation == "eager", ("allow_is_causal_skip", "allow_is_bidirectional_skip")
    changes = {"mask_function": _every_key} | (dict.fromkeys(skips, False) if is_eager else {})
    kept = masking_utils.sdpa_mask(**arguments | changes)
    if kept is None:
        return None
    window = reach if causal or reach is None else reach + 1
    mask = BandMask((batch, 1, queries, keys), arguments["dtype"] if is_eager else torch.bool, device, causal, window)
    if arguments["attention_mask"] is not None:
        mask.hidden = ~kept[:, :, :1]
    if isinstance(end, Tensor):
        mask.key_lengths = end.to(torch.int32).reshape(-1).expand(batch)
    elif not is_at_end:
        mask.key_lengths = torch.full((batch,), end, dtype=torch.int32, device=device)
    if config.may_pack and queries == keys and not any([arguments.get(name) for name in skips]):
        # A sample begins wherever a token does not see the one before it.
        sample, token = torch.arange(batch, device=device)[:, None], torch.arange(queries, device=device)[None]
        follows = arguments["mask_function"](sample, sample[:1], token, (token - 1).clamp(min=0))
        mask.pack((~follows | (token == 0)).expand(batch, -1))
    if is_eager:
        mask.note_blind_queries()
    return mask


masking_utils.AttentionMaskInterface.register(IMPLEMENTATION, _band_mask)


def maker_for(function: Any, model: Any) -> MaskMaker | None:
    """None if a layer of the model might treat a `BandMask` otherwise than a tensor."""
    parts = [layer for layer in model.modules() if layer is not model]
    if any(map(_has_rule_for_dense_masks, parts)):
        return None
    classes = {original_class(layer) for layer in parts}
    if any(_names_in(cls) & {*MAKERS, "create_masks_for_generate"} for cls in classes):
        return None
    if not any("ALL_ATTENTION_FUNCTIONS" in _names_in(cls) for cls in classes):
        return None
    if any(map(_asks_type_of_mask, (*classes, original_class(model)))):
        return None
    # Only such a model is known to do without the attention weights, unless it records them with hooks.
    backends = ("_supports_sdpa", "_supports_flash_attn", "_supports_flex_attn")
    has_backends = any(getattr(model, name, False) for name in backends)
    return _proved_maker(function, has_backends and bool(getattr(model, "_can_record_outputs", None)))


def _has_rule_for_dense_masks(layer: Any) -> bool:
    if not hasattr(layer, RULE) or getattr(layer, "takes_band_masks", False):
        return False
    stock: Any = original_class(layer)
    return any("mask" in name for name in inspect.signature(stock.forward).parameters)


def _methods_of(cls: type) -> Iterator[FunctionType]:
    for base in cls.__mro__:
        if "forward" in vars(base) and not base.__module__.startswith("torch."):
            yield from (inspect.unwrap(each) for each in vars(base).values() if isinstance(each, FunctionType))


@functools.cache
def _names_in(cls: type) -> frozenset[str]:
    return frozenset(name for method in _methods_of(cls) for name in method.__code__.co_names)


@functools.cache
def _asks_type_of_mask(cls: type) -> bool:
    for method in _methods_of(cls):
        if not {"isinstance", "is_tensor"}.intersection(method.__code__.co_names):
            continue
        try:
            calls = [node for node in ast.walk(source.tree_of(method)) if isinstance(node, ast.Call) and node.args]
        except source.Unreadable:
            return True
        for call in calls:
            asks = ast.unparse(call.func).endswith(("isinstance", "is_tensor"))
            if asks and "mask" in ast.unparse(call.args[0]) and ast.unparse(call.args[-1]) != "dict":
                return True
    return False


@functools.cache
def _proved_maker(function: Any, replaces_eager: bool) -> MaskMaker | None:
    maker = MaskMaker(function, replaces_eager)
    try:
        return maker if in_isolation(lambda: _agrees(maker, function)) else None
    except Exception:  # another release may fail in any way
        return None


def _agrees(maker: MaskMaker, function: Any) -> bool:
    """With the stock function, on a padded batch and a packed one."""
    padding = torch.tensor([[1, 1, 1, 1, 1, 0, 0], [0, 0, 1, 1, 1, 1, 1]])
    positions = torch.tensor([[0, 1, 2, 3, 0, 0, 1], [0, 1, 2, 3, 4, 5, 6]])
    caches = dict.fromkeys({"cache", "past_key_values"}.intersection(inspect.signature(function).parameters))
    for implementation in _STOCK_INTERFACES:
        config = PreTrainedConfig(sliding_window=3, attn_implementation=implementation)
        for mask, others in ((padding, {}), (None, {"position_ids": positions})):
            named = {"config": config, "inputs_embeds": torch.zeros(2, 7, 1), "attention_mask": mask, **others}
            named |= dict.fromkeys(sorted(caches)[:1])
            want, got = function(**named), as_tensor(maker.banded(named))
            if want is None and got is not None and implementation == "eager":
                want = torch.zeros_like(got)
            if (want is None) != (got is None) or (want is not None and not want.equal(got)):
                return False
    return True
