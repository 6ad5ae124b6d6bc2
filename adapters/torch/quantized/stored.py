"""A checkpoint's files, and one quantised matrix in them: checked by its headers, and later read and packed."""

import functools
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lightop._core.backend import Array
from lightop._ops.quant_gemm.checkpoints.checkpoint import Checkpoint, OtherGptqVersion, Stacked
from lightop._ops.quant_gemm.checkpoints.joined import Joined
from lightop._ops.quant_gemm.checkpoints.packing import pack
from lightop._ops.quant_gemm.expert_weights import ExpertWeights, from_arrays
from lightop.torch._backend.tensors import to_array, to_numpy

from .settings import Storage, refusal

# For each argument of pack_experts, what checkpoints call it.
SUFFIXES = {
    "weight": ("qweight", "weight_packed", "weight"),
    "scale": ("scales", "weight_scale", "weight_scale_inv"),
    "zero_point": ("qzeros", "weight_zero_point"),
    "g_idx": ("g_idx", "weight_g_idx"),
}
_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "U8": "uint8"}
_DTYPES |= {f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)}


class Files(ExitStack):
    def __init__(self, paths: Sequence[str]) -> None:
        super().__init__()
        self.file_of: dict[str, Any] = {}
        for path in map(Path, paths):
            if not path.exists():
                raise FileNotFoundError(
                    f"lightop.load_quantized: the checkpoint's index names {path}, which is missing"
                )
            if path.suffix != ".safetensors":
                raise refusal(f"the weights must be in safetensors files, got {path.name}")
            try:
                file = self.enter_context(safe_open(path, "pt"))
            except SafetensorError as error:
                raise OSError(f"lightop.load_quantized: {path} is damaged or incomplete: {error}") from None
            self.file_of |= dict.fromkeys(file.keys(), file)

    def shape(self, key: str) -> tuple[int, ...]:
        return tuple(self.file_of[key].get_slice(key).get_shape())

    def dtype(self, key: str) -> str:
        name: str = self.file_of[key].get_slice(key).get_dtype()
        return _DTYPES.get(name, name)

    def read(self, key: str) -> Tensor:
        tensor: Tensor = self.file_of[key].get_tensor(key)
        return tensor


@dataclass
class StoredMatrix:
    """A linear layer, or one projection of one expert."""

    name: str
    storage: Storage
    keys: dict[str, str]  # by their suffixes

    def key(self, argument: str) -> str | None:
        return next((self.keys[suffix] for suffix in SUFFIXES[argument] if suffix in self.keys), None)

    def check(self, files: Files, outs: int, ins: int) -> None:
        """That its tensors are what the config says, for a matrix of that size."""
        storage, is_gptq_or_awq = self.storage, self.storage.format.startswith(("gptq", "awq"))
        needed = [
            "weight",
            "scale",
            *["zero_point"] * (is_gptq_or_awq or storage.is_symmetric is False),
            *["g_idx"] * storage.needs_g_idx,
        ]
        for argument in needed:
            if self.key(argument) is None or (argument == "weight" and is_gptq_or_awq != ("qweight" in self.keys)):
                suffixes = SUFFIXES[argument][:1] if is_gptq_or_awq else SUFFIXES[argument][1:]
                raise refusal(f"{self.name} has no {' or '.join(suffixes)}, which its config ({storage}) calls for")
        groups, words = -(-ins // storage.group_size) if storage.group_size > 0 else 1, -(-ins * storage.bits // 32)
        shapes: dict[str, list[tuple[int, ...]]]
        if is_gptq_or_awq:
            weight = (ins, -(-outs // 8)) if storage.format == "awq" else (words, outs)
            shapes = {"weight": [weight], "scale": [(groups, outs)], "zero_point": [(groups, -(-outs // 8))]}
        else:
            others = [(outs,), (1,), (1, 1), ()] if storage.group_size < 0 else []
            weight = outs, words if "weight_packed" in self.keys else ins
            shapes = {"weight": [weight], "scale": [(-(-outs // storage.scale_rows), groups), *others]}
        for argument, allowed in (shapes | {"g_idx": [(ins,)]}).items():
            if (key := self.key(argument)) and files.shape(key) not in allowed:
                raise refusal(
                    f"{key} has shape {list(files.shape(key))}, which contradicts the config. With {ins} inputs, "
                    f"{outs} outputs and {storage}, it must be {list(allowed[0])}"
                )
        dtype = files.dtype(key := self.key("weight") or "")
        wanted = "float8_e4m3fn" if storage.format == "fp8" else "int8" if key.endswith(".weight") else "int32"
        if dtype != wanted:
            raise refusal(f"{key} is {dtype}, which contradicts the config. With {storage}, it must be {wanted}")


def packed(files: Files, parts: Sequence[Sequence[StoredMatrix]], outs: int, ins: int, beside: Tensor) -> ExpertWeights:
    """Each part has a matrix for every expert, and its share of the output channels."""
    first = parts[0][0]
    try:
        checkpoints = [_checkpoint(files, part, outs // len(parts), beside.device) for part in parts]
        form, arrays = pack(Joined(checkpoints, ins), first.storage.group_size)
    except OtherGptqVersion:
        own, other = ("gptq", "gptq_v2") if first.storage.format == "gptq" else ("gptq_v2", "gptq")
        raise refusal(
            f"the config says checkpoint_format={own!r}, but the zero points of {first.name} are those of a symmetric "
            f"{other!r} checkpoint, so every weight would be off by a step. Set checkpoint_format to {other!r}"
        ) from None
    except (TypeError, ValueError) as error:
        cause = str(error).removeprefix("lightop.pack_experts: ")
        raise refusal(f"in {first.name}{' or its fellow experts' * (len(parts[0]) > 1)}, {cause}") from None
    if form.has_zero_points and first.storage.is_symmetric:
        raise refusal(f"{first.name} has zero points, which contradicts the config. It says symmetric")
    return from_arrays(form, arrays, beside)


def _checkpoint(files: Files, experts: Sequence[StoredMatrix], outs: int, device: torch.device) -> Checkpoint:
    storage = experts[0].storage

    def stacked(argument: str) -> Any:
        keys = [key for expert in experts if (key := expert.key(argument))]
        if not keys or (argument == "zero_point" and storage.format == "fp8"):
            return None
        if len(keys) < len(experts) or len({(files.shape(key), files.dtype(key)) for key in keys}) > 1:
            raise ValueError(f"{argument} must have one shape and dtype for all experts")
        shape, dtype = files.shape(keys[0]), files.dtype(keys[0])
        if argument == "weight":
            return Stacked(argument, (len(keys), *shape), dtype, lambda e: to_array(files.read(keys[e]).to(device)))
        if (
            argument != "g_idx"
            and storage.group_size < 0
            and shape in [(), (1,), (1, 1), (outs,)]
            and "qweight" not in experts[0].keys
        ):
            is_per_word = dtype == "int32" and len(shape) == 2
            shape = shape if is_per_word else (outs, 1)

        @functools.cache  # packing reads the small tensors several times
        def read(expert: int) -> Array:
            tensor = files.read(keys[expert])
            return to_numpy(tensor if tensor.shape == shape else tensor.reshape(-1, 1).expand(shape))

        return Stacked(argument, (len(keys), *shape), dtype, read)

    return Checkpoint(
        stacked("weight"), stacked("scale"), stacked("zero_point"), stacked("g_idx"), storage.bits, storage.format
    )
