"""The training jobs of models.py, and some of inference: published configurations, with random weights and data."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

Batch = tuple[int, ...]
Conditions = Callable[[Batch, Any], dict[str, Tensor]]  # given the latents' shape and dtype


@dataclass(frozen=True)
class Job:
    make: Callable[[], Any]
    # (model, batch) -> a function that gives a model's loss, or its result, on fixed data
    bind: Callable[[Any, Batch], Callable[[Any], Tensor]]
    batches: dict[str, Batch]  # for each device
    is_language_model: bool = False  # which has bfloat16 weights on a GPU, as has one that does not train
    has_lora: bool = False
    trains: bool = True

    @property
    def has_narrow_weights(self) -> bool:
        return self.is_language_model or not self.trains


def _of_transformers(name: str, **settings: Any) -> Callable[[], Any]:
    def make() -> Any:
        import transformers

        cls = getattr(transformers, name)
        return cls(cls.config_class(**settings))

    return make


def _predict_tokens(model: Any, batch: Batch) -> Callable[[Any], Tensor]:
    ids = torch.randint(5, model.config.vocab_size, batch)
    return lambda model: model(ids, labels=ids).loss


def _causal(name: str, **settings: Any) -> Job:
    make = _of_transformers(f"{name}ForCausalLM", use_cache=False, **settings)
    return Job(make, _predict_tokens, {"cuda": (4, 2048), "cpu": (1, 256)}, is_language_model=True)


def _encoder(name: str, **settings: Any) -> Job:
    def bind(model: Any, batch: Batch) -> Callable[[Any], Tensor]:
        """The samples fill from a third of the length to all of it."""
        mask = (torch.arange(batch[1]) < torch.linspace(batch[1] / 3, batch[1], batch[0])[:, None]).long()
        ids, labels = torch.randint(5, 30000, batch) * mask + (1 - mask), torch.randint(2, batch[:1])
        return lambda model: model(ids, attention_mask=mask, labels=labels).loss

    return Job(
        _of_transformers(f"{name}ForSequenceClassification", **settings), bind, {"cuda": (32, 256), "cpu": (2, 128)}
    )


def _classifier(name: str, **settings: Any) -> Job:
    def make() -> Any:
        import timm

        return timm.create_model(name, num_classes=1000, **settings).to(memory_format=torch.channels_last)

    def bind(model: Any, batch: Batch) -> Callable[[Any], Tensor]:
        images, labels = (
            torch.randn(batch).contiguous(memory_format=torch.channels_last),
            torch.randint(1000, batch[:1]),
        )
        return lambda model: torch.nn.functional.cross_entropy(model(images), labels)

    return Job(make, bind, {"cuda": (64, 3, 224, 224), "cpu": (2, 3, 224, 224)})


def _transcribe(model: Any, batch: Batch) -> Callable[[Any], Tensor]:
    features, labels = torch.randn(batch), torch.randint(5, 50000, (batch[0], 96))
    return lambda model: model(features, labels=labels).loss


def _denoiser(name: str, conditions: Conditions, batches: dict[str, Batch], **settings: Any) -> Job:
    def make() -> Any:
        import diffusers

        model = getattr(diffusers, name)(**settings)
        return model.to(memory_format=torch.channels_last) if "UNet" in name else model

    def bind(model: Any, batch: Batch) -> Callable[[Any], Tensor]:
        latents, given = torch.randn(batch, dtype=model.dtype), conditions(batch, model.dtype)
        given["timestep"] = torch.full(batch[:1], 500)
        return lambda model: model(latents, **given).sample

    return Job(make, bind, batches, trains=False)


def _prompt(tokens: int, width: int, pooled_width: int = 0, has_places: bool = False) -> Conditions:
    def conditions(batch: Batch, dtype: Any) -> dict[str, Tensor]:
        shapes: dict[str, Batch] = {"encoder_hidden_states": (batch[0], tokens, width)}
        shapes |= {"pooled_projections": (batch[0], pooled_width)} if pooled_width else {}
        shapes |= {"img_ids": (batch[1], 3), "txt_ids": (tokens, 3)} if has_places else {}
        return {name: torch.randn(shape, dtype=dtype) for name, shape in shapes.items()}

    return conditions


def _decoder(classes: int, width: int, inner: int, layers: int, heads: int, groups: int, **more: Any) -> dict[str, Any]:
    sizes = {"vocab_size": classes, "hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    return sizes | {"num_attention_heads": heads, "num_key_value_heads": groups} | more


_LLAMA = _causal("Llama", **_decoder(128256, 2048, 8192, 16, 32, 8, tie_word_embeddings=True))
_EXPERTS = {"moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8, "head_dim": 128}
_WHISPER = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 12, "attention_heads": 12, "ffn_dim": 3072}.items()
}
_DEBERTA = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
_DEBERTA_PLACES = {"pos_att_type": ["p2c", "c2p"], "position_buckets": 256, "share_att_key": True}
_LATENTS: dict[str, Batch] = {"cuda": (8, 4, 64, 64), "cpu": (1, 4, 32, 32)}

JOBS = {
    "Llama-1B": _LLAMA,
    "Llama-1B-LoRA": replace(_LLAMA, has_lora=True),
    "Qwen3-0.6B": _causal("Qwen3", **_decoder(151936, 1024, 3072, 28, 16, 8, head_dim=128, tie_word_embeddings=True)),
    "Gemma3-1B": _causal("Gemma3", **_decoder(262144, 1152, 6912, 26, 4, 1, head_dim=256, sliding_window=512)),
    "Qwen3-MoE": _causal("Qwen3Moe", **_decoder(151936, 2048, 6144, 4, 32, 4, **_EXPERTS)),  # 4 of its 48 layers
    "BERT": _encoder("Bert"),
    "RoBERTa": _encoder("Roberta", max_position_embeddings=514),
    "ModernBERT": _encoder("ModernBert"),
    "MPNet": _encoder("MPNet"),
    "DeBERTa": _encoder("DebertaV2", relative_attention=True, pooler_hidden_size=768, **_DEBERTA, **_DEBERTA_PLACES),
    "Whisper-small": Job(
        _of_transformers("WhisperForConditionalGeneration", use_cache=False, d_model=768, **_WHISPER),
        _transcribe,
        {"cuda": (8, 80, 3000), "cpu": (1, 80, 3000)},
    ),
    "ViT-B": _classifier("vit_base_patch16_224"),
    "ConvNeXt-T": _classifier("convnext_tiny"),
    "EfficientNet-B0": _classifier("efficientnet_b0"),
    "ResNet-50": _classifier("resnet50"),
    "GPT-2": Job(
        _of_transformers("GPT2LMHeadModel", use_cache=False), _predict_tokens, {"cuda": (8, 1024), "cpu": (1, 256)}
    ),
    "DiT-XL": _denoiser(
        "DiTTransformer2DModel",
        lambda batch, _: {"class_labels": torch.randint(1000, batch[:1])},
        _LATENTS,
        sample_size=64,
    ),
    "UNet": _denoiser("UNet2DConditionModel", _prompt(77, 768), _LATENTS, cross_attention_dim=768),
    "Flux": _denoiser(  # 6 of its 57 blocks
        "FluxTransformer2DModel",
        _prompt(512, 4096, 768, has_places=True),
        {"cuda": (1, 4096, 64), "cpu": (1, 64, 64)},
        num_layers=2,
        num_single_layers=4,
    ),
    "Wan": _denoiser(  # 4 of the 1.3B model's 30 blocks
        "WanTransformer3DModel",
        _prompt(512, 4096),
        {"cuda": (1, 16, 5, 60, 104), "cpu": (1, 16, 1, 16, 16)},
        num_layers=4,
        num_attention_heads=12,
        ffn_dim=8960,
    ),
    # Nothing was tuned on these.
    "SmolLM2-135M": _causal("Llama", **_decoder(49152, 576, 1536, 30, 9, 3, tie_word_embeddings=True)),
    "OLMo2-1B": _causal("Olmo2", **_decoder(100352, 2048, 8192, 16, 16, 16)),
    "DINOv2-B": _classifier("vit_base_patch14_dinov2", img_size=224),
    "SD3": _denoiser(  # 6 of its 24 blocks
        "SD3Transformer2DModel",
        _prompt(333, 4096, 2048),
        {"cuda": (2, 16, 128, 128), "cpu": (1, 16, 16, 16)},
        num_layers=6,
        num_attention_heads=24,
        caption_projection_dim=1536,
    ),
}
