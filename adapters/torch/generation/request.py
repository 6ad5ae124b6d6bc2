"""Which calls the loop covers. That is decided before anything runs."""

import functools
import inspect
import itertools
from typing import Any

import torch
from torch import nn
from transformers import GenerationMixin, StoppingCriteriaList, StopStringCriteria
from transformers.generation import GenerationMode

from lightop.torch._kit import KIT
from lightop.torch._rules.common.support import has_kernels

from .loop import decode
from .twin import has_own_hooks

_SIGNATURE = inspect.signature(GenerationMixin.generate)
_UNCOVERED_ARGUMENTS = ("custom_generate", "assistant_model", "synced_gpus")
_UNCOVERED_SETTINGS = ("output_attentions", "output_hidden_states", "token_healing", "is_assistant")
# The loop stands in for these.
_STOCK_METHODS = ("generate", "_sample")


class Request:
    def __init__(self, model: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        self._model = _unwrapped(model)
        self._given = _SIGNATURE.bind_partial(None, *arguments).arguments | options

    def objection(self) -> str | None:
        return self._objection_to_model() or self._objection_to_call()

    def own_options(self) -> dict[str, Any]:
        """Those that hand the call to the loop. transformers passes such a loop neither streamer nor tokenizer."""
        streamer, strings = self._given.get("streamer"), self._settings.stop_strings

        def loop(model: Any, input_ids: Any, stopping_criteria: Any, **others: Any) -> Any:
            if strings is not None and not any(type(each) is StopStringCriteria for each in stopping_criteria):
                on_strings = StopStringCriteria(self._given["tokenizer"], strings)
                stopping_criteria = StoppingCriteriaList([*stopping_criteria, on_strings])
            return decode(model, input_ids, stopping_criteria=stopping_criteria, streamer=streamer, **others)

        return {"custom_generate": loop} | ({} if strings is None else {"stop_strings": None})

    @functools.cached_property
    def _settings(self) -> Any:
        options = {name: value for name, value in self._given.items() if name not in _SIGNATURE.parameters}
        return self._model._prepare_generation_config(self._given.get("generation_config"), **options)[0]

    def _objection_to_model(self) -> str | None:
        model = self._model
        if not isinstance(model, GenerationMixin) or not isinstance(model, nn.Module):
            return "the model is not one of transformers'"
        for name in _STOCK_METHODS:
            if getattr(getattr(model, name), "__func__", None) is not getattr(GenerationMixin, name):
                return f"the model has a {name} of its own"
        if self._model.config.is_encoder_decoder:
            return "the model has an encoder"
        if KIT.is_watched() or any(map(has_own_hooks, model.modules())):
            return "a layer has a hook or a forward of its own, or is compiled"
        tensors = list(itertools.chain(model.parameters(), model.buffers()))
        if not KIT.are_plain(*tensors) or len({each.device for each in tensors}) != 1:
            return "the weights are not plain tensors on one device"
        if not has_kernels(*[each for each in tensors if each.is_floating_point()]):
            return "no kernel takes the weights' dtype or device"
        return "autocast is on" if torch.is_autocast_enabled(tensors[0].device.type) else None

    def _objection_to_call(self) -> str | None:
        for name in _UNCOVERED_ARGUMENTS:
            if self._given.get(name) not in (None, False):
                return f"{name} is given"
        settings = self._settings
        if (mode := settings.get_generation_mode()) not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
            return f"its mode is {mode.value}"
        if not settings.use_cache or settings.cache_implementation not in (None, "dynamic"):
            return "it asks for another cache, or for none"
        if settings.stop_strings is not None and self._given.get("tokenizer") is None:
            return "stop_strings has no tokenizer"
        return next((f"{name} is set" for name in _UNCOVERED_SETTINGS if getattr(settings, name, None)), None)


def _unwrapped(model: Any) -> Any:
    """torch.compile's wrapper and PEFT's pass `generate` on. Learned prompts change the cache between steps."""
    model = getattr(model, "_orig_mod", model)
    if type(model).__module__ == "peft.peft_model" and not model.active_peft_config.is_prompt_learning:
        return model.get_base_model()
    return model
