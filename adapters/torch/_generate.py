"""Generates text with a model of transformers'."""

from typing import Any


def generate(model: Any, *arguments: Any, **options: Any) -> Any:
    """Takes the arguments of `model.generate` and gives its results, with fused layers and a CUDA graph for each token.

    What it does not cover runs as in `model.generate`, and the logger "lightop.generate" says why at level INFO.
    The model is not changed, and nothing is kept after the call.
    """
    if not callable(getattr(model, "generate", None)):
        raise TypeError(f"lightop.generate: model must have a generate method, got {type(model).__name__}")
    from .generation import call  # which imports transformers

    return call(model, arguments, options)
