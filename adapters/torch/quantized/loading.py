"""Fills a transformers model from a quantised checkpoint.

Before transformers loads the float tensors, each quantised layer's weights are taken out of the model, and a buffer
of their packed size holds their place. So a device map counts and places them, and no float copy is ever made.
Afterwards each layer is read, packed on that buffer's device, and replaced.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightop._ops.quant_gemm.routed import float_weights
from lightop._quantize.progress import with_progress
from lightop.torch._backend import stock

from .converter import CONVERTER, is_conv1d
from .experts import QuantizedExperts, are_plain, are_stacked_experts, stacked_weight, weight_names
from .names import Names, Target
from .settings import Settings, refusal
from .stored import SUFFIXES, Files, StoredMatrix, packed

_MARKS = {suffix for suffixes in SUFFIXES.values() for suffix in suffixes} - {"weight"}
# Activations are quantised per token, and the cache stays in float.
_UNUSED = r"\.(weight_shape|(input|output|[qkv]|kv)_(scale|zero_point)|activation_scale|input_scale_ub)$"
_ROOM = "_packed_room"


class Weight(NamedTuple):
    """One of the model's, as [experts, outs, ins]."""

    parts: list[list[StoredMatrix]]
    outs: int
    ins: int

    def packed_bytes(self) -> int:
        storage = self.parts[0][0].storage
        scale_bytes = 3 / storage.group_size if storage.group_size > 0 else 0
        return int(len(self.parts[0]) * self.outs * self.ins * (storage.bits / 8 + scale_bytes))


class Loader:
    def __init__(
        self, model: Any, paths: Sequence[str], settings: Settings, key_mapping: dict[str, str] | None
    ) -> None:
        self._paths, self._names = paths, Names(model, key_mapping)
        self._layers: dict[str, dict[str, Weight]] = {}  # by the layer's name, and its own for the parameter
        with Files(paths) as files:
            for parameter, found in self._stored_matrices(files, settings).items():
                name, _, own = parameter.rpartition(".")
                self._layers.setdefault(name, {})[own] = self._weight(files, model, parameter, found)
            self._untie(model, files)
        if not self._layers:
            raise refusal("the checkpoint has a quantisation config, but no quantised tensor of this model's")
        for name, weights in self._layers.items():
            _make_room(model, name, weights)
        layers = "|".join(map(re.escape, self._layers))
        model._keys_to_ignore_on_load_unexpected |= {_UNUSED, rf"(^|\.)({layers})\.", rf"\.({'|'.join(_MARKS)})$"}

    def finish(self, model: Any) -> None:
        places = CONVERTER.places(model)
        with Files(self._paths) as files, torch.no_grad():
            for name in with_progress(list(self._layers), "load_quantized"):
                layer, weights = model.get_submodule(name), self._layers[name]
                beside = getattr(layer, _ROOM if hasattr(layer, _ROOM) else "weight")
                experts = {own: packed(files, *weight, beside) for own, weight in weights.items()}
                first = next(iter(weights.values())).parts[0][0]
                if not hasattr(layer, _ROOM):  # a router or an embedding, which has no quantised form
                    # transformers may have put the codes there. Layers that are tied keep sharing the parameter.
                    made = layer.weight if layer.weight.itemsize > 1 else self._names.state[f"{name}.weight"]
                    layer.weight.data = float_weights(stock, experts["weight"], made.dtype)[0]
                    layer.weight.requires_grad_()
                    continue
                if "weight" in weights:
                    new = CONVERTER.linear(
                        layer, experts["weight"], _bias(files, first, layer, beside), first.storage.activation_bits
                    )
                else:
                    _require_no_biases(files, name, weights)
                    new = QuantizedExperts(
                        layer, [experts[own] for own in weight_names(layer)], first.storage.activation_bits
                    )
                delattr(layer, _ROOM)
                CONVERTER.replace(places[id(layer)], new)
        for name, parameter in model.named_parameters():
            if not parameter.is_floating_point() and self._names.state.get(name, parameter).is_floating_point():
                raise refusal(f"the checkpoint has integers for {name}, which is no quantised layer's weight")

    def _untie(self, model: Any, files: Files) -> None:
        """A head and its embedding differ if both are stored, and either is quantised."""
        tied, quantised = model.all_tied_weights_keys, {f"{name}.weight" for name in self._layers}
        if pairs := [pair for pair in tied.items() if not quantised.isdisjoint(pair)]:
            stored = {self._names.target_of(key.rpartition(".")[0]).parameter for key in files.file_of}
            for target, source in pairs:
                if target in stored and source in stored:
                    del tied[target]

    def _stored_matrices(self, files: Files, settings: Settings) -> dict[str, dict[Any, StoredMatrix]]:
        """By the model's parameter, and then by the projection and the expert, if those are stacked."""
        suffixes: dict[str, dict[str, str]] = {}
        for key in files.file_of:
            layer, _, suffix = key.rpartition(".")
            suffixes.setdefault(layer, {})[suffix] = key
        found: dict[str, dict[Any, StoredMatrix]] = {}
        for layer, keys in suffixes.items():
            has_codes = "weight" in keys and files.dtype(keys["weight"]).startswith(("int", "uint", "float8", "F8"))
            if not has_codes and all(keys[mark] in self._names.state for mark in _MARKS & keys.keys()):
                continue
            target = self._names.target_of(layer)
            if (
                target.parameter not in self._names.state
            ):  # such as a draft head. Nothing that the model needs may be missing
                continue
            place = _place(layer, target)
            own_name = target.parameter.rpartition(".")[0] + (f".{place[1]}.{place[0]}" if place else "")
            if (storage := settings([layer, own_name])) is None:
                raise refusal(f"{layer} is quantised, which contradicts the config. That leaves it in float")
            found.setdefault(target.parameter, {}).setdefault(place, StoredMatrix(layer, storage, {})).keys.update(keys)
        return found

    def _weight(self, files: Files, model: Any, parameter: str, found: dict[Any, StoredMatrix]) -> Weight:
        name, _, own = parameter.rpartition(".")
        layer, projections = model.get_submodule(name), self._names.projections(parameter)
        if own == "weight" and layer.weight.ndim == 2:
            parts, (outs, ins) = [[found[None]]], CONVERTER.linear_weight(layer).shape
        elif projections and are_stacked_experts(layer) and are_plain(layer):
            count, outs, ins = stacked_weight(layer, own).shape
            wanted = [[(projection, expert) for expert in range(count)] for projection in projections]
            for projection, expert in sorted(found.keys() ^ {place for part in wanted for place in part})[:1]:
                state = "is one too many" if (projection, expert) in found else "is missing or in float"
                raise refusal(
                    f"{name} must have {count} quantised experts, but {projection} of expert {expert} {state}"
                )
            parts = [[found[place] for place in part] for part in wanted]
        else:
            raise refusal(
                f"{name} is quantised in the checkpoint, but lightop has no quantised form of {type(layer).__name__}"
            )
        if len({matrix.storage for part in parts for matrix in part}) > 1:
            raise refusal(f"the experts of {name} must all have the same settings")
        for matrix in found.values():
            matrix.check(files, outs // len(parts), ins)
        return Weight(parts, outs, ins)


def _place(layer: str, target: Target) -> tuple[str, int] | None:
    if target.is_rearranged:
        raise refusal(
            f"transformers splits or rearranges {layer} as it loads it, which is not supported for a quantised layer"
        )
    return (target.projection, int(re.findall(r"\.(\d+)\.", layer)[-1])) if target.projection else None


def _make_room(model: Any, name: str, weights: dict[str, Weight]) -> None:
    layer = model.get_submodule(name)
    if "weight" not in weights:
        bits = {weight.parts[0][0].storage.activation_bits for weight in weights.values()}
        if weights.keys() != set(weight_names(layer)) or len(bits) > 1:
            raise refusal(f"the projections of {name} must all be quantised, to the same scheme")
    elif not (isinstance(layer, torch.nn.Linear) or is_conv1d(layer)) or _keeps_its_code(model, name):
        key = f"{name}.weight"
        keys = key, *(target for target, source in model.all_tied_weights_keys.items() if source == key)
        model._keys_to_ignore_on_load_missing |= {f"^{re.escape(each)}$" for each in keys}
        return
    for own in weights:
        # The model's initialisers may still look at it.
        vars(layer)[own] = layer._parameters.pop(own).detach()
    room = torch.empty(sum(weight.packed_bytes() for weight in weights.values()), dtype=torch.uint8, device="meta")
    layer.register_buffer(_ROOM, room, persistent=False)


def _keeps_its_code(model: Any, name: str) -> bool:
    """A tied weight must stay a parameter, and a subclass of Linear may compute something else."""
    tied = model.all_tied_weights_keys
    return f"{name}.weight" in {*tied, *tied.values()} or CONVERTER.has_own_code(model.get_submodule(name))


def _bias(files: Files, matrix: StoredMatrix, layer: Any, beside: Tensor) -> Tensor | None:
    """AutoGPTQ once wrote a bias of zeros for every layer."""
    if layer.bias is not None or "bias" not in matrix.keys:
        bias: Tensor | None = layer.bias
        return bias
    stored = files.read(matrix.keys["bias"])
    return stored.to(beside.device) if stored.any() else None


def _require_no_biases(files: Files, name: str, weights: dict[str, Weight]) -> None:
    matrices = (matrix for weight in weights.values() for part in weight.parts for matrix in part)
    if any("bias" in matrix.keys and files.read(matrix.keys["bias"]).any() for matrix in matrices):
        raise refusal(f"the experts of {name} have biases in the checkpoint, and none in the model")
