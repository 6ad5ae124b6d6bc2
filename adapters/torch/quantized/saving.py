"""A quantised model as the tensors and the config of a compressed-tensors checkpoint.

All layers of a scheme share one config group, since transformers reads experts by a single one. That format's groups
must divide a row, so a larger group is written as several that have the same scale.
"""

import math
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightop._core.declaration import DTYPES
from lightop._ops.quant_gemm.checkpoints import unpacking
from lightop._ops.quant_gemm.checkpoints.arrays import padded, reinterpreted
from lightop._ops.quant_gemm.checkpoints.checkpoint import FP8_BLOCK
from lightop._ops.quant_gemm.expert_weights import ExpertWeights, pack_experts
from lightop._ops.quant_gemm.form import Form
from lightop._ops.quant_gemm.packed_format import GROUP_SIZES, STEP_DEPTH
from lightop._ops.quant_gemm.schemes import Scheme
from lightop._quantize.models import summary
from lightop.torch import nn

from .experts import QuantizedExperts
from .names import Names

State = dict[str, Tensor]


@dataclass
class Quantized:
    """A linear layer or a block of experts."""

    name: str
    layer: Any
    weights: dict[str, ExpertWeights]  # by the float layer's names for them

    @property
    def are_experts(self) -> bool:
        return "weight" not in self.weights

    @property
    def forms(self) -> list[Form]:
        return [each._form for each in self.weights.values()]

    @property
    def scheme(self) -> Scheme:
        return Scheme(self.forms[0].bits, getattr(self.layer, "activation_bits", 8), self.forms[0].fp8 == 1)


@dataclass(frozen=True)
class Group:
    scheme: Scheme
    size: int  # 0 for a scale per channel
    is_symmetric: bool
    is_packed: bool

    @staticmethod
    def of(scheme: Scheme, layers: list[Quantized]) -> "Group":
        forms = [form for layer in layers for form in layer.forms]
        size = 0
        if any(form.group_size for form in forms):
            size = (
                STEP_DEPTH
                if scheme.fp8
                else math.gcd(STEP_DEPTH, *(n for form in forms for n in (form.group_size, form.in_features)))
            )
        # transformers reads integer experts only if they are packed.
        is_packed = scheme.bits == 4 or (not scheme.fp8 and any(layer.are_experts for layer in layers))
        return Group(scheme, size, not any(form.has_zero_points for form in forms), is_packed)

    @property
    def format(self) -> str:
        return "pack-quantized" if self.is_packed else "float-quantized" if self.scheme.fp8 else "int-quantized"

    def config(self, targets: list[str]) -> dict[str, Any]:
        kind = {"type": "float" if self.scheme.fp8 else "int", "symmetric": True, "dynamic": False}
        weights = kind | {"num_bits": self.scheme.bits, "symmetric": self.is_symmetric, "strategy": "channel"}
        inputs = kind | {"num_bits": 8, "strategy": "token", "dynamic": True}
        if self.size and self.scheme.fp8:
            weights |= {"strategy": "block", "block_structure": [FP8_BLOCK, self.size]}
        elif self.size:
            weights |= {"strategy": "group", "group_size": self.size}
        activations = inputs if self.scheme.activation_bits == 8 else None
        return {"targets": targets, "format": self.format, "weights": weights, "input_activations": activations}


def checkpoint_of(model: Any) -> tuple[State, dict[str, Any] | None]:
    """The config is None if no layer can be written quantised."""
    layers, names, state = list(_quantized_layers(model)), Names(model), model.state_dict()
    tied = {key for pair in model.get_expanded_tied_weights_keys(all_submodels=True).items() for key in pair}
    in_float = {layer.name: reason for layer in layers if (reason := _obstacle(layer, names, tied))}
    groups: dict[Group, list[Quantized]] = {}
    for scheme in dict.fromkeys(layer.scheme for layer in layers):
        own = [layer for layer in layers if layer.scheme == scheme and layer.name not in in_float]
        if scheme.bits == 4 and any(form.group_size for layer in own for form in layer.forms):
            uneven = [each for each in own if any(form.in_features % GROUP_SIZES[0] for form in each.forms)]
            in_float |= {
                layer.name: f"its groups must divide a row, and be multiples of {GROUP_SIZES[0]}" for layer in uneven
            }
        if own := [layer for layer in own if layer.name not in in_float]:
            groups[Group.of(scheme, own)] = own
    for reason in dict.fromkeys(in_float.values()):
        named = summary(name for name in in_float if in_float[name] == reason)
        warnings.warn(
            f"lightop: save_pretrained writes {named} dequantised, since in compressed-tensors {reason}",
            stacklevel=4,
        )

    group_of = {layer.name: group for group, own in groups.items() for layer in own}
    for layer in layers:
        for key in layer.layer.state_dict().keys() - dict(layer.layer.named_parameters()).keys():
            del state[f"{layer.name}.{key}"]
        if not layer.are_experts and layer.layer.bias is not None:
            state[f"{layer.name}.bias"] = layer.layer.bias.to(layer.layer.weight.dtype, copy=True)
        state |= (
            _float_state(layer, model.dtype) if layer.name in in_float else _state(layer, group_of[layer.name], names)
        )
    return state, _config(model, groups, list(in_float)) if groups else None


def _quantized_layers(model: Any) -> Iterator[Quantized]:
    for name, layer in model.named_modules(remove_duplicate=False):
        if isinstance(layer, QuantizedExperts):
            yield Quantized(
                name, layer, dict(zip(layer.weight_names, (layer.w1.experts, layer.w2.experts), strict=True))
            )
        elif isinstance(layer, nn.QuantizedLinear):
            yield Quantized(name, layer, {"weight": layer.packed})
        elif isinstance(layer, nn.W8A8Linear):
            yield Quantized(
                name, layer, {"weight": pack_experts(layer.codes[None], layer.scale[None, :, None], bits=8)}
            )


def _obstacle(layer: Quantized, names: Names, tied: set[str]) -> str | None:
    """What the format lacks for a layer."""
    if f"{layer.name}.weight" in tied:
        return "a layer cannot be tied, as the config's tie_word_embeddings makes it"
    if getattr(layer.layer, "_was_conv1d", False):
        return "a Conv1D cannot be quantised"
    if any(form.has_g_idx for form in layer.forms):
        return "groups cannot be out of order"
    if layer.are_experts and not all(names.projections(f"{layer.name}.{own}") for own in layer.weights):
        return "experts must be stored one by one, and this model's are not"
    if not layer.are_experts and names.is_rearranged_when_saved(layer.name):
        return "a layer cannot be split, joined or renamed on loading"
    for own, weights in layer.weights.items():
        form, parts = weights._form, len(names.projections(f"{layer.name}.{own}") or [own])
        for records in weights._tensors[1] if form.has_zero_points or (form.fp8 and form.group_size) else ():
            scale, zeros = unpacking.records(records, form)
            if zeros.max() > 7:
                return "a zero point must fit in 4 bits"
            if form.fp8 and not all(map(_is_by_blocks, scale[: form.out_features].chunk(parts))):
                return f"FP8 groups must be blocks of {FP8_BLOCK} channels"
    return None


def _is_by_blocks(scale: Tensor) -> bool:
    return torch.equal(scale, scale[::FP8_BLOCK].repeat_interleave(FP8_BLOCK, 0)[: len(scale)])


def _float_state(layer: Quantized, dtype: torch.dtype) -> State:
    state, is_transposed = (
        {},
        getattr(layer.layer, "_was_conv1d", False) or getattr(layer.layer, "is_transposed", False),
    )
    for own, weights in layer.weights.items():
        codes, scales, order = weights._tensors
        orders = [None] * len(codes) if order is None else order
        matrices = (unpacking.float_weight(weights._form, *each) for each in zip(codes, scales, orders, strict=True))
        stack = torch.stack([(each.T if is_transposed else each).to("cpu", dtype) for each in matrices])
        state[f"{layer.name}.{own}"] = stack if layer.are_experts else stack[0]
        if layer.are_experts:  # transformers asks the model for its shape, to know whether to transpose it
            vars(layer.layer)[own] = torch.nn.Parameter(stack.to("meta"), requires_grad=False)
    return state


def _state(layer: Quantized, group: Group, names: Names) -> State:
    state = {}
    for own, weights in layer.weights.items():
        form, projections = weights._form, names.projections(f"{layer.name}.{own}") if layer.are_experts else None
        outs, ins = form.out_features, form.in_features
        columns = [first // (form.group_size or ins) for first in range(0, ins, group.size or ins)]
        for expert in range(form.num_experts):
            scale, zeros = (each[:outs, columns] for each in unpacking.records(weights._tensors[1][expert], form))
            values = unpacking.codes(weights._tensors[0][expert], form.bits)[:outs, :ins].to(torch.int8)
            scale = scale.to(getattr(torch, DTYPES[form.scale_dtype]))
            prefixes = [f"{layer.name}.{expert}.{each}" for each in projections] if projections else [layer.name]
            for prefix, *parts in zip(
                prefixes, *(each.chunk(len(prefixes)) for each in (values, scale, zeros)), strict=True
            ):
                for suffix, tensor in _tensors(group, *parts).items():
                    state[f"{prefix}.{suffix}"] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
    return state


def _tensors(group: Group, values: Tensor, scale: Tensor, zeros: Tensor) -> State:
    if group.scheme.fp8:
        return {"weight": values.view(torch.float8_e4m3fn), "weight_scale": scale[:: FP8_BLOCK if group.size else 1]}
    if not group.is_packed:
        return {"weight": values, "weight_scale": scale}
    state = {
        "weight_packed": _words(values, group.scheme.bits),
        "weight_scale": scale,
        "weight_shape": torch.tensor(values.shape),
    }
    return state if group.is_symmetric else state | {"weight_zero_point": _words(zeros.T, 4).T}


def _words(values: Tensor, bits: int) -> Tensor:
    """Along each row, low bits first, each value plus half its range."""
    fields = padded((values.to(torch.int16) + 2 ** (bits - 1)).to(torch.uint8), 1, 32 // bits)
    words: Tensor = reinterpreted(fields if bits == 8 else fields[:, ::2] | fields[:, 1::2] << 4, "int32")
    return words


def _config(model: Any, groups: dict[Group, list[Quantized]], in_float: list[str]) -> dict[str, Any]:
    """The group with the most linear layers takes all that no other names."""
    ranked = sorted(groups, key=lambda group: -sum(not layer.are_experts for layer in groups[group]))
    targets = {
        group: [rf"re:{re.escape(each.name)}\.\d+\." if each.are_experts else each.name for each in groups[group]]
        for group in ranked[1:]
    }
    quantized = {layer.name for own in groups.values() for layer in own}
    ignored = [
        rf"re:{re.escape(name)}\.\d+\." if name.endswith("experts") else name
        for name, layer in model.named_modules(remove_duplicate=False)
        if name not in quantized and (name in in_float or _is_linear_in_a_checkpoint(layer))
    ]
    formats = {group.format for group in ranked}
    return {
        "quant_method": "compressed-tensors",
        "format": ranked[0].format if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{i}": group.config(targets.get(group, ["Linear"])) for i, group in enumerate(ranked)},
        "ignore": ignored,
    }


def _is_linear_in_a_checkpoint(layer: Any) -> bool:
    """Other readers make a Linear of a router, and of each projection of each expert."""
    has_matrix = getattr(layer._parameters.get("weight"), "ndim", 0) == 2 and not isinstance(layer, torch.nn.Embedding)
    return has_matrix or isinstance(layer, torch.nn.Linear) or "down_proj" in layer._parameters
