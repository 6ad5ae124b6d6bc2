"""Opens the pickles of lightop 0.1.0, which named private classes and functions, in modules that are gone."""

import importlib
import pkgutil
import re
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import lightop

from ._fuse.pickling import awaiting_state, set_state

_HF, _DIFFUSERS = "transformers.models.{0}.modeling_{0}", "diffusers.models."
# Each fused class had the name of its stock class, which is in one of these modules.
_STOCK_MODULES = {
    "paddle._models.norms": ["paddle.nn"],
    "paddle._models.transformer": ["paddle.nn"],
    "torch._models.bert": [_HF.format("bert")],
    "torch._models.diffusers_attention": [_DIFFUSERS + "attention_processor"],
    "torch._models.diffusers_resnet": [_DIFFUSERS + "resnet"],
    "torch._models.diffusers_transformer": [
        _DIFFUSERS + name for name in ("attention", "transformers.transformer_2d", "transformers.transformer_temporal")
    ],
    "torch._models.gpt2": [_HF.format("gpt2")],
    "torch._models.llama": [_HF.format(name) for name in ("llama", "mistral", "qwen2", "qwen3")],
    "torch._models.t5": [_HF.format("t5"), _HF.format("mt5")],
    "torch._models.timm_layers": ["timm.layers"],
    "torch._models.timm_resnet": ["timm.models.resnet"],
    "torch._models.timm_swin": ["timm.models.swin_transformer"],
    "torch._models.torchvision_resnet": ["torchvision.models.resnet"],
    **{f"torch._models.torch_{name}": ["torch.nn"] for name in ("batch_norms", "norms", "sequences", "transformer")},
}
_FORMS = {"FirstConv2d": "channels_last_result", "LastConv2d": "contiguous_result"}
# A stock norm became lightop's public layer, with one of these in an attribute.
_STAND_IN_TESTS = ("_does_not_pay", "_lacks_kernels")
_OLD_MODULE = re.compile(r"lightop\.(_blocks\b.*|oneflow\._optimize|\w+\._models\b.*|\w+\.functional\._\w+)")


def _successor(module: str, name: str) -> Any:
    if ".functional." in module:
        return getattr(importlib.import_module(f"lightop.{module.rpartition('.')[0]}"), name)
    if name in _STAND_IN_TESTS:
        layers = importlib.import_module(f"lightop.{module.partition('.')[0]}.nn")
        layers.LayerNorm.__setstate__ = layers.RMSNorm.__setstate__ = _set_state_of_a_norm
        return name
    if name in _FORMS:
        return awaiting_state(pkgutil.resolve_name("torch.nn:Conv2d"), _FORMS[name])
    if name == "_new_layer":
        return lambda steps, stock, plan: lightop.rebuild_layer(stock)
    if name == "Steps":  # that function's first argument
        return None
    for stock_module in map(importlib.import_module, _STOCK_MODULES.get(module, ())):
        if hasattr(stock_module, name):
            return awaiting_state(getattr(stock_module, name))
    raise AttributeError(f"module 'lightop.{module}' has no attribute {name!r}")


def _set_state_of_a_norm(layer: Any, state: dict[str, Any]) -> None:
    stock: Any = next(base for base in type(layer).__mro__ if not base.__module__.startswith("lightop."))
    if state.pop("_runs_stock_if", None) is None:
        set_state(stock, layer, state)
    else:
        object.__setattr__(layer, "__class__", awaiting_state(stock))
        layer.__setstate__(state)


class OldModules:
    """An import hook, since importing is all that an unpickler does to find a name."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if _OLD_MODULE.fullmatch(name) else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        def find(name: str) -> Any:
            if name.startswith("__"):  # tools probe every loaded module for these
                raise AttributeError(name)
            return _successor(module.__name__.removeprefix("lightop."), name)

        vars(module)["__getattr__"] = find
