"""Stands in for transformers' table of attention functions, in the code of a fused layer.

Its "sdpa" and a model's own eager function run on lightop's kernels where those are faster. Every other call goes to
the stock function, with a dense mask.
"""

import functools
import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS, AttentionInterface

from lightop._ops.attention.patterns import mask_options
from lightop._ops.attention.payoff import Payoff, broadcasts_to, operands_fit

from .band_mask import BandMask, as_tensor
from .common.joined import attend
from .common.probes import in_isolation
from .common.support import has_kernels

# The name of lightop's entries in transformers' interfaces. No model's own configuration ever holds it.
IMPLEMENTATION = "_lightop"
_OPERANDS = ("module", "query", "key", "value", "attention_mask")
_SDPA = F.scaled_dot_product_attention


class Configured:
    """A configuration that names lightop's entries."""

    _attn_implementation = IMPLEMENTATION

    def __init__(self, config: Any) -> None:
        self.stock_config = config

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stock_config, name)


def has_stock_sdpa() -> bool:
    return ALL_ATTENTION_FUNCTIONS["sdpa"] is sdpa_attention_forward and F.scaled_dot_product_attention == _SDPA


def _options_read_by(function: Any) -> frozenset[str]:
    """Its parameters, and any name that it may look up among its other keywords."""
    code = inspect.unwrap(function).__code__
    names = code.co_varnames[len(_OPERANDS) : code.co_argcount + code.co_kwonlyargcount]
    return frozenset({*names, *(each for each in code.co_consts if isinstance(each, str) and each.isidentifier())})


def _gives_any(options: dict[str, Any], names: frozenset[str]) -> bool:
    return any([value is not None and value is not False and name in names for name, value in options.items()])


def _takes(q: Any, k: Any, v: Any) -> bool:
    return type(q) is type(k) is type(v) is Tensor and has_kernels(q, k, v) and operands_fit(q, k, v, "BHSD", True)


def _is_band_of(mask: Any, q: Tensor, k: Tensor) -> bool:
    is_band = isinstance(mask, BandMask) and mask.device == q.device
    return is_band and mask.shape[0] == q.shape[0] and mask.shape[2] == q.shape[2] and mask.shape[3] == k.shape[2]


_UNKNOWN_TO_SDPA = _options_read_by(sdpa_attention_forward) - {"dropout", "scaling", "is_causal"}


def attend_like_sdpa(
    module: Any, query: Any, key: Any, value: Any, attention_mask: Any, *arguments: Any, **options: Any
) -> Any:
    mask = attention_mask
    if not arguments and _takes(query, key, value) and not _gives_any(options, _UNKNOWN_TO_SDPA):
        if _is_band_of(mask, query, key) and mask.is_plain:  # the stock code cannot tell that while it is traced
            options["is_causal"], mask = mask.causal, None
        if (y := _like_sdpa(module, query, key, value, mask, options)) is not None:
            return y, None
    return sdpa_attention_forward(module, query, key, value, as_tensor(mask), *arguments, **options)


def _like_sdpa(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]) -> Tensor | None:
    (batch, heads, queries, depth), keys = q.shape, k.shape[2]
    causal = mask is None and queries > 1 and _is_causal(module, options)
    payoff = Payoff(q, depth, v.shape[3], getattr(module, "training", False))
    if not payoff.beats_fused_kernel(queries, keys, mask is not None, causal):
        return None
    if F.scaled_dot_product_attention != _SDPA:
        return None
    settings = {"scale": options.get("scaling"), "p": options.get("dropout", 0.0)}
    if _is_band_of(mask, q, k):
        y: Tensor = mask.attend(q, k, v, **settings)
        return y
    if mask is not None:
        mask = as_tensor(mask)
        if type(mask) is not Tensor or not broadcasts_to(mask, (batch, heads, queries, keys)):
            return None
        settings |= mask_options(mask)
    elif causal:
        if keys < queries:
            return None
        settings["causal"] = True
        if keys > queries:  # the rest of a static cache is still empty
            k, v = k[:, :, :queries], v[:, :, :queries]
    return attend(q, k, v, **settings)


def _is_causal(module: Any, options: dict[str, Any]) -> bool:
    return bool(getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"])


AttentionInterface.register(IMPLEMENTATION, attend_like_sdpa)


class Routed:
    """A layer whose own code finds `attend_like_sdpa` in the stock table."""

    def __init__(self, layer: Any) -> None:
        self._layer, self.config = layer, Configured(layer.config)

    @classmethod
    def if_sdpa(cls, layer: Any) -> Any:
        return cls(layer) if layer.config._attn_implementation == "sdpa" and has_stock_sdpa() else layer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)


class _Specimen:
    """The layer that an eager function is probed with. It notes what is read of it."""

    def __init__(self, **attributes: Any) -> None:
        self.attributes, self.read = attributes, set[str]()

    def __getattr__(self, name: str) -> Any:
        self.read.add(name)
        if name not in self.attributes:
            raise AttributeError(name)
        return self.attributes[name]


class EagerAttention:
    """A model's `eager_attention_forward`, if a probe shows that it computes what `attention` does."""

    def __init__(self, function: Any) -> None:
        self.function, self._takes_cap, self._reads_sinks, self._unknown = function, False, False, frozenset[str]()
        # Some models give sinks to a part of their layers, and the others take another branch of the function.
        self._proved_with_sinks, self._proved_without = self._is_proved(True), self._is_proved(False)

    def attend(
        self, module: Any, query: Any, key: Any, value: Any, attention_mask: Any, *arguments: Any, **options: Any
    ) -> Any:
        # A model makes a BandMask only if it can do without the weights, which it records with hooks.
        if not arguments and _takes(query, key, value) and _is_band_of(attention_mask, query, key):
            wants_weights = module._forward_hooks or options.get("output_attentions")
            if self._covers(module, options) and not wants_weights and self._pays(query, key, value, module.training):
                return self._fused(module, query, key, value, attention_mask, options), None
        return self.function(module, query, key, value, as_tensor(attention_mask), *arguments, **options)

    def _covers(self, module: Any, options: dict[str, Any]) -> bool:
        is_proved = self._proved_without if self._sinks_of(module) is None else self._proved_with_sinks
        return is_proved and options.get("scaling") is not None and not _gives_any(options, self._unknown)

    def _sinks_of(self, module: Any) -> Tensor | None:
        return getattr(module, "sinks", None) if self._reads_sinks else None

    @staticmethod
    def _pays(q: Tensor, k: Tensor, v: Tensor, training: bool) -> bool:
        payoff = Payoff(q, q.shape[3], v.shape[3], training)
        return payoff.beats_softmax(q.shape[0], q.shape[1], q.shape[2], k.shape[2])

    def _fused(self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: BandMask, options: dict[str, Any]) -> Tensor:
        settings = {"scale": options["scaling"], "p": options.get("dropout", 0.0), "training": module.training}
        settings |= {"softcap": options.get("softcap")} if self._takes_cap else {}
        if (sinks := self._sinks_of(module)) is not None:
            return mask.attend(q, k, v, sinks=sinks, **settings)
        if not mask.may_be_blind:
            return mask.attend(q, k, v, **settings)
        # The stock mask is finite, so a query that sees no key weighs them all, and passes them gradients.
        dtype = Payoff(q, q.shape[3], v.shape[3], False).dtype
        bias = mask.dense() if mask.dtype == dtype else mask.dense().clamp(min=torch.finfo(dtype).min).to(dtype)
        return attend(q, k, v, bias=bias, **settings)

    def _is_proved(self, with_sinks: bool) -> bool:
        try:
            return in_isolation(lambda: self._probe(torch.randn(4) if with_sinks else None))
        except Exception:  # another function may fail in any way
            return False

    def _probe(self, sinks: Tensor | None) -> bool:
        read = _options_read_by(self.function)
        self._takes_cap, self._unknown = "softcap" in read, read - {"dropout", "scaling", "softcap"}
        mask = BandMask((2, 1, 5, 7), torch.float32, torch.device("cpu"), True, 4)
        groups = 1
        for training, dropout, softcap in ((False, 0.5, None), (True, 0.0, 1.5), (True, 1.0, None)):
            q, k, v = (torch.randn(2, *rows, 8) for rows in ((4, 5), (4 // groups, 7), (4 // groups, 7)))
            layer = _Specimen(training=training, num_key_value_groups=groups, sinks=sinks, head_dim=8)
            options = {"scaling": 0.7, "dropout": dropout} | ({"softcap": softcap} if self._takes_cap else {})
            want, _ = self.function(layer, q, k, v, mask.dense(), **options)
            self._reads_sinks |= "sinks" in layer.read
            groups = 2 if "num_key_value_groups" in layer.read else 1
            got = self._fused(layer, q, k, v, mask, options)
            if not layer.read <= layer.attributes.keys() or not torch.allclose(got, want, atol=1e-5):
                return False
        return True


class Interfaces:
    """What a layer's code finds under the name ALL_ATTENTION_FUNCTIONS."""

    def __init__(self, eager: Any) -> None:
        self._eager = EagerAttention(eager)

    def get_interface(self, implementation: Any, default: Any) -> Any:
        return self._faster(ALL_ATTENTION_FUNCTIONS.get_interface(implementation, default))

    def __getitem__(self, implementation: str) -> Any:
        return self._faster(ALL_ATTENTION_FUNCTIONS[implementation])

    def __contains__(self, implementation: str) -> bool:
        return implementation in ALL_ATTENTION_FUNCTIONS

    def __getattr__(self, name: str) -> Any:
        return getattr(ALL_ATTENTION_FUNCTIONS, name)

    def _faster(self, function: Any) -> Any:
        if function is sdpa_attention_forward:
            return attend_like_sdpa
        return self._eager.attend if function is self._eager.function else function


interfaces_for = functools.cache(Interfaces)
