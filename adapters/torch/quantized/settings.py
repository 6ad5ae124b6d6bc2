"""Reads a checkpoint's quantisation config, as each tool spells it, into how each layer is stored."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import regex

from lightop._ops.quant_gemm.checkpoints.checkpoint import FP8_BLOCK
from lightop._ops.quant_gemm.form import GROUP_SIZE_CHOICES, is_group_size
from lightop._ops.quant_gemm.packed_format import STEP_DEPTH

Config = Mapping[str, Any]
MOST_MATCHING_SECONDS = 1


class Storage(NamedTuple):
    format: str  # that of pack_experts
    bits: int
    activation_bits: int
    group_size: int = -1  # for a scale per channel or per tensor
    scale_rows: int = 1  # the output channels that share a scale
    is_symmetric: bool | None = None  # None where the tensors have the last word
    needs_g_idx: bool = False

    def __str__(self) -> str:
        return f"{self.format}, {self.bits} bits, " + (
            f"groups of {self.group_size}" if self.group_size > 0 else "no groups"
        )


# From a layer's names, in the checkpoint and in the model. None is for a layer that the config leaves in float.
Settings = Callable[[Sequence[str]], Storage | None]


def refusal(text: str) -> ValueError:
    return ValueError(f"lightop.load_quantized: {text}")


def settings_of(config: object) -> Settings:
    if not isinstance(config, Mapping):
        raise refusal(f"the quantisation config must be a JSON object, got {config!r}")
    # AutoAWQ's and AutoGPTQ's own files name no method.
    implied = "awq" if "w_bit" in config else "gptq" if "desc_act" in config or "damp_percent" in config else None
    method = _word(config, "quant_method", "method", default=implied)
    if method not in _READERS:
        raise refusal(f"quant_method must be gptq, awq, compressed-tensors or fp8, got {method!r}")
    return _READERS[method](config)


def _first(config: Config, *names: str, default: Any = None) -> Any:
    return next((config[name] for name in names if config.get(name) is not None), default)


def _word(config: Config, *names: str, default: str | None = None) -> str | None:
    value = _first(config, *names, default=default)
    return None if value is None else str(value).strip().lower().replace("_", "-")


def _integer(config: Config, *names: str, default: int | None = None) -> int:
    value = _first(config, *names, default=default)
    if not re.fullmatch(r"-?\d+(\.0)?", str(value)):
        raise refusal(f"{names[0]} must be an integer, got {value!r}")
    return int(float(value))


def _flag(config: Config, name: str, default: bool) -> bool:
    value = _first(config, name, default=default)
    if value not in (True, False):
        raise refusal(f"{name} must be true or false, got {value!r}")
    return bool(value)


def _require(name: str, value: object, *supported: object) -> None:
    if value not in supported:
        raise refusal(f"{name}={value!r} is not supported. It must be {' or '.join(map(repr, supported))}")


def _group_size(config: Config, *names: str, default: int | None = None) -> int:
    size = _integer(config, *names, default=default)
    if size != -1 and not is_group_size(size):
        raise refusal(f"group_size={size} is not supported. It must be {GROUP_SIZE_CHOICES}, or -1")
    return size


def _texts(config: Config, name: str, default: Sequence[str] = ()) -> Sequence[str]:
    value = _first(config, name, default=default)
    if not isinstance(value, list | tuple) or not all(isinstance(each, str) for each in value):
        raise refusal(f"{name} must be a list of names, got {value!r}")
    return value


def _pattern(text: str) -> Callable[[str], bool]:
    """A short pattern can backtrack for years, and `re` has no time limit."""
    try:
        compiled = regex.compile(text)
    except regex.error as error:
        raise refusal(f"the config's {text!r} is not a regular expression: {error}") from None

    def matches(name: str) -> bool:
        try:
            return bool(compiled.match(name, timeout=MOST_MATCHING_SECONDS))
        except TimeoutError:
            raise refusal(f"the config's {text!r} takes over {MOST_MATCHING_SECONDS} s to match {name}") from None

    return matches


def _matcher(targets: Collection[str]) -> Callable[[Sequence[str]], list[str]]:
    """Finds the compressed-tensors targets that a layer's names match. A name comes before a pattern."""
    patterns = {target: _pattern(target[3:]) for target in targets if target.startswith("re:")}
    exact = set(targets)
    return lambda names: [
        *(name for name in names if name in exact),
        *(target for target, matches in patterns.items() if any(map(matches, names))),
    ]


def _four_bits(config: Config) -> Storage:
    """GPTQ and AWQ, which GPTQModel writes with the same words."""
    is_awq = _word(config, "quant_method", "method") == "awq" or "w_bit" in config
    layouts = {"gemm": "awq"} if is_awq else {"gptq": "gptq", "gptq-v2": "gptq_v2"}
    layout = _word(config, "checkpoint_format", "format", *["version"] * is_awq, default=next(iter(layouts)))
    if config.get("is_marlin_format") or _word(config, "backend") == "llm-awq":
        layout = "llm-awq" if is_awq else "marlin"
    _require("format", layout, *layouts)
    _require("bits", _integer(config, "bits", "w_bit", "wbits"), 4)
    _require("pack_dtype", str(_first(config, "pack_dtype", default="int32")).removeprefix("torch."), "int32")
    for name in ("rotation", "activation"):
        _require(name, config.get(name) or None, None)
    size = _group_size(config, "group_size", "q_group_size", "groupsize", default=128 if is_awq else -1)
    is_shuffled = not is_awq and size > 0 and _flag(config, "desc_act", False) and not config.get("static_groups")
    return Storage(layouts[str(layout)], 4, 16, size, needs_g_idx=is_shuffled)


def _gptq_or_awq(config: Config) -> Settings:
    """GPTQModel's `dynamic` maps patterns to settings of their own, or with "-:" to none. The first match holds."""
    usual = _four_bits(config)
    dynamic = config.get("dynamic") or {}
    if not isinstance(dynamic, Mapping):
        raise refusal(f"dynamic must map patterns to settings, got {dynamic!r}")
    overrides = [
        (
            _pattern(pattern[2:] if pattern[:2] in ("+:", "-:") else pattern),
            None if pattern[:2] == "-:" else _four_bits({**config, **own}),
        )
        for pattern, own in dynamic.items()
    ]
    return lambda names: next((own for matches, own in overrides if matches(names[0])), usual)


def _fp8(config: Config) -> Settings:
    _require("fmt", _word(config, "fmt", default="e4m3"), "e4m3")
    storage = _fp8_storage("weight_block_size", config.get("weight_block_size"))
    return lambda names: storage


def _fp8_storage(name: str, block: Any) -> Storage:
    if block is None:
        return Storage("fp8", 8, 8)
    _require(name, [int(extent) for extent in re.findall(r"\d+", str(block))], [FP8_BLOCK, STEP_DEPTH])
    return Storage("fp8", 8, 8, STEP_DEPTH, FP8_BLOCK)


def _compressed_tensors(config: Config) -> Settings:
    if isinstance(config.get("quantization_config"), Mapping):  # as transformers once nested it
        config = {**config, **config["quantization_config"]}
    _require("sparsity_config's format", _word(config.get("sparsity_config") or {}, "format", default="dense"), "dense")
    if config.get("transform_config"):
        raise refusal("a transform_config, which rotates the activations, is not supported")
    groups = config.get("config_groups")
    if not isinstance(groups, Mapping) or not all(isinstance(group, Mapping) for group in groups.values()):
        raise refusal(f"config_groups must map names to schemes, got {groups!r}")
    storages = {
        target: _scheme(group, _word(group, "format", default=_word(config, "format")))
        for group in groups.values()
        if group.get("weights")
        for target in _texts(group, "targets", ["Linear"])
    }
    ignoring, matching = _matcher(_texts(config, "ignore")), _matcher(storages)

    def storage_of(names: Sequence[str]) -> Storage | None:
        if ignoring(names):
            return None
        classes = [name for name in ("Linear", "Embedding") if name in storages]
        return next((storages[target] for target in matching(names) + classes), None)

    return storage_of


def _scheme(group: Config, layout: str | None) -> Storage:
    weights, inputs = group["weights"], group.get("input_activations")

    def kind(arguments: Config) -> str:
        return f"{_word(arguments, 'type', default='int')}{_integer(arguments, 'num_bits', default=8)}"

    scheme = kind(weights), kind(inputs) if inputs else "float16"
    if scheme not in [("int4", "float16"), ("int4", "int8"), ("int8", "int8"), ("float8", "float8")]:
        raise refusal(
            f"{scheme[0]} weights with {scheme[1]} activations are not supported. "
            "The schemes are w4a16, w4a8, w8a8 and fp8"
        )
    layouts = "pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision"
    _require("format", layout or layouts[0], *layouts)
    size = _integer(weights, "group_size", default=-1)
    strategy = _word(weights, "strategy", default="group" if size > 0 else "channel")
    is_symmetric = _flag(weights, "symmetric", True)
    if scheme[0] == "int4":
        _require("strategy", strategy, "group", "channel", "tensor")
        size = _group_size(weights, "group_size") if strategy == "group" else -1
        is_shuffled = size > 0 and _word(weights, "actorder") in ("group", "dynamic", "true")
        return Storage("compressed-tensors", 4, 8 if inputs else 16, size, 1, is_symmetric, is_shuffled)
    _require("for 8-bit weights, symmetric", is_symmetric, True)
    _require("for 8-bit weights, strategy", strategy, "channel", "tensor", *["block"] * (scheme[0] == "float8"))
    if scheme[0] == "int8":
        return Storage("compressed-tensors", 8, 8, is_symmetric=True)
    return _fp8_storage("block_structure", weights.get("block_structure", []) if strategy == "block" else None)


_READERS: dict[str | None, Callable[[Config], Settings]] = {
    **dict.fromkeys(("gptq", "awq"), _gptq_or_awq),
    **dict.fromkeys(("compressed-tensors", "sparseml"), _compressed_tensors),
    **dict.fromkeys(("fp8", "fbgemm-fp8"), _fp8),
}
