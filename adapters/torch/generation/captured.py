"""One step of a model as a CUDA graph. Its inputs, the cache's length among them, are tensors at fixed addresses."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin

from . import attention, cuda
from .cache import CACHE, StaticCache, Uncovered
from .dry_step import DryStep
from .joined import join
from .late_rotation import LateRotation
from .sealed import Padding, SealedCache
from .twin import fuse, own_configs, twin_of
from .user_code import is_users

_MASK = "attention_mask"
_SETTINGS = (bool, int, float, str, type(None))
_SHARE_FOR_JOINING = 4  # joined weights take at most this fraction of the free memory
# transformers' batched experts never wait for the device, but copy an expert's weights for each token that it gets.
_MOST_SAMPLES_TO_BATCH_EXPERTS = 32
_WAITING_EXPERTS = (None, "eager", "auto", "grouped_mm")


def capturable_twin(model: Any, groups: list[list[str]], batch: int) -> Any:
    twin = twin_of(model)
    for config in own_configs(twin):
        attention.switch(config)
        if config._experts_implementation in _WAITING_EXPERTS and batch <= _MOST_SAMPLES_TO_BATCH_EXPERTS:
            config._experts_implementation = {"": "batched_mm"}
    join(twin, groups, cuda.free_bytes(model.device) // _SHARE_FOR_JOINING)
    fuse(twin, model)
    return twin


class CapturedStep:
    """For calls like `inputs`, while the cache has room. It writes the next slot, and does not count it."""

    def __init__(self, twin: Any, cache: StaticCache, inputs: dict[str, Any]) -> None:
        self._twin, self._cache, device = twin, cache, twin.device
        self._form = self._form_of(inputs)
        if self._form is None:
            raise Uncovered("a step has an input that is neither a setting nor a tensor, or a mask of its own")
        self._inputs = {name: value for name, value in inputs.items() if name not in (CACHE, _MASK)}
        self._tensors = {name: value.clone() for name, value in self._inputs.items() if isinstance(value, Tensor)}
        self._length = torch.zeros((), dtype=torch.int64, device=device)
        self._kept: Tensor | None = None
        self._rotation = LateRotation()
        batch, mask = len(inputs["input_ids"]), inputs.get(_MASK)
        if mask is not None and not (prepares_as_usual(twin) and mask.all()):
            self._kept = torch.ones(batch, cache.end, dtype=torch.bool, device=device)
        # Given none, some models look for padding in the tokens, or make a mask as long as the cache.
        if mask is not None or _MASK in inspect.signature(twin.forward).parameters:
            self._inputs[_MASK] = Padding(batch, self._kept)
        self._load(inputs)
        with DryStep(device):
            self._step()
        self._graph = cuda.Graph(self._step, device)

    def takes(self, inputs: dict[str, Any]) -> bool:
        return self._form_of(inputs) == self._form

    def __call__(self, inputs: dict[str, Any]) -> Any:
        """The next call overwrites the result's tensors."""
        self._load(inputs)
        self._graph.replay()
        return self._graph.outputs

    def close(self) -> None:
        self._graph.close()

    def _form_of(self, inputs: dict[str, Any]) -> dict[str, Any] | None:
        """All of a call that the graph takes for granted."""
        form: dict[str, Any] = {}
        for name, value in inputs.items():
            if name == _MASK and value is not None:
                if not isinstance(value, Tensor) or value.shape[1:] != (self._cache.length + 1,):
                    return None
                form[name] = len(value)
            elif isinstance(value, Tensor):
                form[name] = value.shape, value.dtype, value.device
            elif isinstance(value, _SETTINGS):
                form[name] = value
            elif name != CACHE:
                return None
        return form

    def _load(self, inputs: dict[str, Any]) -> None:
        self._length.fill_(self._cache.length)
        for name, tensor in self._tensors.items():
            tensor.copy_(inputs[name])
        if self._kept is not None:
            self._kept[:, : self._cache.length + 1].copy_(inputs[_MASK])

    def _step(self) -> Any:
        cache = SealedCache(self._cache, self._length, self._rotation)
        with self._rotation.step():
            outputs = self._twin(**self._inputs | self._tensors | {CACHE: cache}, return_dict=True)
        if outputs.get(CACHE) is not cache or len(cache.updated) != len(cache.layers):
            raise Uncovered("a step does not add to every layer of its cache")
        outputs[CACHE] = self._cache.stock
        return outputs


def prepares_as_usual(model: Any) -> bool:
    """Whether the code between its steps is transformers' own, which extends a mask with ones and reads no cache."""
    names = "prepare_inputs_for_generation", "_update_model_kwargs_for_generation"
    methods = {getattr(GenerationMixin, name): getattr(getattr(model, name), "__func__", None) for name in names}
    return not model.is_remote_code() and all(own is stock and not is_users(own) for stock, own in methods.items())
