"""A tiny model and a batch for any architecture of transformers, from its default config and its forward's signature.

Nothing here knows an architecture: sizes are cut by their usual names, and the first batch that runs is taken.
"""

import contextlib
import inspect
import itertools
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.models.auto import configuration_auto, modeling_auto

Batch = dict[str, Any]
BATCH, LENGTH, VOCABULARY, LAYERS = 2, 16, 512, 2
_PART = r"((encoder|decoder|text|vision|audio|speech_encoder|t2u_encoder|t2u_decoder)_)?"
_DEPTH = rf"{_PART}(num_hidden_layers|num_layers|n_layers?|layers|depth|num_(en|de)coder_layers|num_blocks)"
# The most that a setting may be, by its name.
_SIZES: dict[str, float] = {
    _DEPTH: LAYERS,
    r".*(vocab_size|vocab_size_per_layer_input)": VOCABULARY,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|intermediate_dim)(_mlp)?|d_ff|dff|d_inner|n_inner|mlp_dim": 64,
    r"(moe_)?(num|n)_(local_|routed_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts": 2,
    r"n_group|topk_group|first_k_dense_replace|num_dense_layers|n_shared_experts": 1,
    r"num_kv_shared_layers": 0,
    r"max_position_embeddings": 4096,
    r"(mamba_)?(chunk_size|d_state)|(ssm_)?state_size": 16,
    r"image_size|img_size": 224,
}
_WIDTHS: dict[str, float] = {
    rf"{_PART}(hidden_size|d_model|n_embd|embed_dim|emb_dim|dim|hidden_dim|embedding_size|embedding_dim)": 64,
    r"word_embed_proj_dim|projection_(size|dim)|out(put)?_hidden_size|lru_width|pooler_hidden_size": 64,
    rf"{_PART}(num_attention_heads|attention_heads|num_heads|n_heads?|num_(key_value|kv)_heads)": 2,
    r"(linear_(key|value)_|global_|v_|index_)?head_dim|d_kv|d_head|kv_channels|(q|kv)_lora_rank|rotary_dim": 32,
    r"(linear_num_(key|value)|index_n|mamba_n)_heads": 2,
    r"width_coefficient": 0.05,
    r"depth_coefficient": 0.5,
}
# Heads of their usual size suit the settings that depend on it, such as the sections of a rotary embedding.
_WIDE, _WIDER = ({key: wide if n == 64 else n for key, n in _WIDTHS.items() if n != 32} for wide in (128, 256))
# Dividing every width alike keeps those equal that must be.
_ANY_WIDTH = re.compile(
    r"(?!.*(image|img|patch|window|vocab|chunk|crop|sample|batch|hop|kernel|grid|input_dim|feature_size))"
    r".*(sizes?|dims?|dimension|channels?|channels_list|width|filters|features|d_model|n_embd|_rank)"
)
# The widths' limits, their divisor, and the most parameters in millions. The last is for backbones of a fixed size.
_ATTEMPTS = [(_WIDTHS, 1, 4), ({}, 8, 16), (_WIDER, 1, 16), (_WIDE, 1, 8), ({}, 2, 16), ({}, 1, 16), (_WIDTHS, 1, 32)]
_RANDOM = re.compile(r"drop|jitter|mask_(time|feature)_prob")


class TooLarge(Exception):
    pass


def names() -> list[str]:
    return sorted(name for name in configuration_auto.CONFIG_MAPPING_NAMES if _class_name(name))


def _class_name(name: str) -> str | None:
    """The bare model, or else the first with a head."""
    tables = [table for key, table in vars(modeling_auto).items() if re.fullmatch(r"MODEL_\w*MAPPING_NAMES", key)]
    found = next((table[name] for table in [modeling_auto.MODEL_MAPPING_NAMES, *tables] if name in table), None)
    return found[0] if isinstance(found, tuple | list) else found


def candidates(name: str) -> Iterator[tuple[Any, Iterator[Batch]] | Exception]:
    """Ever larger models, each with the batches to try on it, or why it cannot be made."""
    for widths, divisor, millions in _ATTEMPTS:
        try:
            config = transformers.AutoConfig.for_model(name)
            _shrink(config, _SIZES | widths, divisor)
            with _at_most(millions * 10**6):
                model = getattr(transformers, str(_class_name(name)))(config)
        except Exception as error:
            yield error
        else:
            yield model, _batches(model)


@contextlib.contextmanager
def _at_most(parameters: int) -> Iterator[None]:
    sizes: list[int] = []

    def count(module: Any, name: str, parameter: Any) -> None:
        sizes.append(parameter.numel())
        if sum(sizes) > parameters:
            raise TooLarge(f"more than {parameters:,} parameters")

    with torch.nn.modules.module.register_module_parameter_registration_hook(count):
        yield


def _shrink(config: Any, limits: dict[str, float], divisor: int) -> None:
    settings, tokens = dict(vars(config)), itertools.count(VOCABULARY - 1, -1)
    depths = {value for key, value in settings.items() if re.fullmatch(_DEPTH, key) and type(value) is int}
    for key, value in settings.items():
        limit = next((size for pattern, size in limits.items() if re.fullmatch(pattern, key)), None)
        if isinstance(value, transformers.PretrainedConfig):
            _shrink(value, limits, divisor)
        elif type(value) in (int, float) and limit is not None:
            value = min(value, limit)
        elif type(value) is int and re.search(r"(token_id|token_index|_index|_idx)$", key) and value >= VOCABULARY:
            value = next(tokens)
        elif divisor > 1 and _ANY_WIDTH.fullmatch(key) and value is not None:
            value = _divided(value, divisor)
        elif type(value) is float and _RANDOM.search(key):
            value = 0.0
        elif isinstance(value, list | tuple) and re.fullmatch(r"depths|\w*num_(blocks|layers)", key):
            value = [min(depth, LAYERS) for depth in value]
        elif isinstance(value, list | tuple) and len(value) in depths and re.search("layer|type|pattern", key):
            # One layer of each kind, where there are two.
            value = [value[0], next((kind for kind in value if kind != value[0]), value[0])]
        elif key == "use_cache":
            value = False
        elif value is None and limit is not None and re.search("heads|^head_dim|expert|^vocab|^moe_", key):
            value = limit
        elif value is None and key == "pad_token_id":
            value = 0
        vars(config)[key] = value
    if isinstance(settings.get("_out_indices"), list) and len(settings.get("stage_names") or ()) - 1 in depths:
        # A backbone needs a layer for each feature map that it gives.
        config.num_hidden_layers = layers = max(LAYERS, len(config.out_indices))
        config.stage_names = config.stage_names[: layers + 1]
        config.out_indices = list(range(layers + 1))[-len(config.out_indices) :]


def _divided(width: Any, divisor: int) -> Any:
    if isinstance(width, list | tuple):
        return [_divided(each, divisor) for each in width]
    return width // divisor if type(width) is int and width >= 32 and width % divisor == 0 else width


def _setting(config: Any, keys: str, default: Any) -> Any:
    """From the config or one of its parts."""
    parts = [config, *(part for part in vars(config).values() if isinstance(part, transformers.PretrainedConfig))]
    return next((vars(part)[key] for key in keys.split() for part in parts if vars(part).get(key)), default)


def _batches(model: Any) -> Iterator[Batch]:
    """Those with the most kinds of input first."""
    config, accepted = model.config, inspect.signature(model.forward).parameters
    size = _setting(config, "image_size img_size", 64)
    image = [size, size] if isinstance(size, int) else list(size)[-2:]
    channels, frames = _setting(config, "num_channels", 3), _setting(config, "num_frames frames_per_clip", 2)
    bins = _setting(config, "num_mel_bins feature_projection_input_dim input_feat_per_channel input_dim", 80)
    steps, series = _setting(config, "context_length", 32), _setting(config, "num_input_channels", 1)
    images = [(channels, *image), (frames, channels, *image), (channels, 256, 256)]
    shapes: dict[str, list[tuple[int, ...]]] = {
        "pixel_values": images,
        "pixel_values_videos": [] if "input_ids" in accepted else images[1:2],
        "input_values": [(2048,), (1, 2048), (_setting(config, "max_length", 64), bins)],
        "input_features": [(bins, 2 * _setting(config, "max_source_positions", 32)), (64, bins)],
        "past_values": [(steps, series), (steps,)],
    }
    ids = torch.randint(3, 20, (BATCH, LENGTH))
    text = {key: ids for key in ("input_ids", "decoder_input_ids") if key in accepted}
    if "bbox" in accepted:
        text["bbox"] = torch.zeros(BATCH, LENGTH, 4, dtype=torch.long)
    if "grid_thw" in accepted and isinstance(patch := _setting(config, "patch_size", 14), int):
        patches = torch.randn(16, channels * _setting(config, "temporal_patch_size", 1) * patch**2)
        yield {next(iter(accepted)): patches, "grid_thw": torch.tensor([[1, 4, 4]])}
    media = [{key: torch.randn(BATCH, *shape)} for key in shapes if key in accepted for shape in shapes[key]]
    # A language model that takes images needs a processor to place their tokens.
    if not (text and _setting(config, "image_token_id image_token_index audio_token_id", None)):
        yield from (text | each for each in media)
        yield from (text | each | {"attention_mask": torch.ones_like(ids)} for each in media[:1] if text)
    if text:
        yield text
        yield text | {"attention_mask": torch.ones_like(ids)}
        yield from ({key: ids for key in text if key != "input_ids"} | each for each in media)
    if "inputs_embeds" in accepted:
        yield {"inputs_embeds": torch.randn(BATCH, LENGTH, _setting(config, "hidden_size", 64))}
