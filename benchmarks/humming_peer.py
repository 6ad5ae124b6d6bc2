"""Humming's w4a16 products, with the tiles that its own heuristics choose."""

import importlib
import importlib.util
import json
from typing import Any

from torch import Tensor

from lightop._tools.bench.host import Host, Step


def takes_part(host: Host) -> bool:
    return host.device == "cuda" and bool(importlib.util.find_spec("humming"))


def layer_of(weight: Tensor, group: int) -> Any:
    """`weight` is one matrix, or one for each expert."""
    *experts, channels, depth = weight.shape
    layer = importlib.import_module("humming.layer").HummingLayer(
        shape_n=channels,
        shape_k=depth,
        num_experts=experts[0] if experts else None,
        torch_dtype=weight.dtype,
        weight_config={"dtype": "int4", "group_size": group},
    )
    layer.cuda().load_from_unquantized(weight)
    layer.transform()
    return layer


def routed(layer: Any, x: Tensor, ids: Tensor) -> Step:
    """The product alone: the slots are sorted here, beforehand."""
    heuristics = importlib.import_module("humming.tune").get_heuristics_config
    tiles = heuristics(layer.humming_config, shape_m=ids.numel(), gemm_type="indexed")
    sort = importlib.import_module("humming.testing.data").generate_moe_tensors
    order = sort(ids.int(), layer.num_experts, "indexed", tiles["block_shape"][0])[2:]
    given = dict(zip(("sorted_ids", "expert_ids", "num_tokens_padded"), order, strict=True))
    given |= {"compute_config": json.dumps({"gemm_type": "indexed"}), "tuning_config": json.dumps(tiles)}
    return lambda: layer(x, top_k=ids.numel() // len(x), **given)
