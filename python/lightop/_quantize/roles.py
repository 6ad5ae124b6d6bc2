"""Finds the layers that stay in float because of what they are for: errors there cost much, and they save little."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from lightop._fuse.kit import Kit

Layers = list[tuple[str, Any]]

_HEAD_NAMES = ("lm_head", "head", "classifier", "score", "qa_outputs")


def roles(kit: Kit, model: Any, layers: Layers) -> dict[int, str]:
    """By each layer's id."""
    found = {id(layer): "tied to another layer" for layer in _tied(layers)}
    found |= {id(layer): "an adapter" for name, layer in layers if "lora_" in name}
    found |= {id(layer): "a router" for layer in _routers(kit, layers)}
    found |= {id(part): "the output head" for head in _heads(kit, model, layers) for _, part in kit.named_layers(head)}
    return found | {id(layer): "an embedding" for _, layer in layers if isinstance(layer, kit.library.nn.Embedding)}


def matrices(layer: Any) -> list[Any]:
    """Its own parameters that have two axes or more."""
    return [each for each in layer._parameters.values() if each is not None and len(each.shape) > 1]


def _tied(layers: Layers) -> list[Any]:
    owners = Counter(id(matrix) for _, layer in layers for matrix in matrices(layer))
    return [layer for _, layer in layers if any(owners[id(matrix)] > 1 for matrix in matrices(layer))]


def _outputs(kit: Kit, layer: Any) -> int | None:
    """Of a linear layer, or of one that holds just a matrix as that would."""
    has_matrix = len(getattr(layer._parameters.get("weight"), "shape", ())) == 2
    return kit.backend.layer_bases.linear_weight(layer).shape[0] if has_matrix else None


def _heads(kit: Kit, model: Any, layers: Layers) -> Iterator[Any]:
    for _, layer in layers:
        for method in ("get_output_embeddings", "get_classifier"):  # transformers' and timm's
            if hasattr(type(layer), method) and isinstance(head := getattr(layer, method)(), kit.Layer):
                yield head
    yield from (layer for name, layer in layers if name in _HEAD_NAMES or name.endswith(".lm_head"))
    # Under any name, the last linear layer may undo the first embedding.
    embeddings = [layer for _, layer in layers if isinstance(layer, kit.library.nn.Embedding)]
    linears = [layer for _, layer in layers if isinstance(layer, kit.backend.layer_bases.Linear)]
    for embedding, linear in zip(embeddings[:1], linears[-1:], strict=False):
        vocabulary, width = embedding.weight.shape
        if _outputs(kit, linear) == vocabulary != width and width in linear.weight.shape:
            yield linear


def _routers(kit: Kit, layers: Layers) -> Iterator[Any]:
    """Beside some experts, a router has an output for each, and a shared expert's gate has one."""
    for name, layer in layers:
        if "router" in name.lower():
            yield layer
        children = {key: child for key, child in getattr(layer, kit.CHILDREN).items() if child is not None}
        experts = {key: count for key, child in children.items() if (count := _expert_count(kit, key, child))}
        for key in children.keys() - experts.keys() if experts else ():
            if "expert" not in key or "gate" in key:
                parts = (part for _, part in kit.named_layers(children[key]))
                yield from (part for part in parts if _outputs(kit, part) in (1, *experts.values()))


def _expert_count(kit: Kit, name: str, layer: Any) -> int:
    if "expert" not in name or ("shared" in name and not isinstance(layer, kit.SEQUENCES)):
        return 0
    return next((each.shape[0] for each in matrices(layer) if len(each.shape) == 3), len(list(kit.children(layer))))
