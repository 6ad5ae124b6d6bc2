"""Hugging Face's tables that look a layer up by its exact class. Their others go by its name, which fusing keeps."""

import contextlib
import importlib
import sys


def needs_exact_class(cls: type) -> bool:
    """transformers' pipelines give a vocoder only to the classes in one table, which cannot be added to."""
    if not cls.__module__.startswith("transformers.") or not hasattr(cls, "save_pretrained"):
        return False
    tables = importlib.import_module("transformers.models.auto.modeling_auto")
    return cls.__name__ in tables.MODEL_FOR_TEXT_TO_SPECTROGRAM_MAPPING_NAMES.values()


def add_like(fused: type, stock: type) -> None:
    """diffusers' caches, and its skipping of layers, ask a registry what each block returns."""
    if "diffusers" in sys.modules and "Block" in stock.__name__:
        # Earlier releases have no registry, and it refuses a class that it does not know.
        with contextlib.suppress(ImportError, ValueError):
            registry = importlib.import_module("diffusers.hooks._helpers").TransformerBlockRegistry
            registry._registry[fused] = registry.get(stock)
