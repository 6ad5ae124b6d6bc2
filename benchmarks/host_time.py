"""The host's time for models so small that their arithmetic does not count, before and after `optimize`, as CSV."""

import copy
import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import timm
import torch
import transformers

import lightop.torch

ROUNDS, LAYERS = 25, 6
_IDS = torch.randint(50, (1, 4))
_SIZES: dict[str, Any] = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}


def _of_transformers(name: str) -> tuple[Any, Any]:
    config = transformers.AutoConfig.for_model(name, **_SIZES, num_hidden_layers=LAYERS, use_cache=False)
    return transformers.AutoModel.from_config(config), _IDS  # type: ignore[no-untyped-call]


def _of_timm(name: str, side: int, **options: Any) -> tuple[Any, Any]:
    return timm.create_model(name, num_classes=0, **options), torch.randn(2, 3, side, side)


MODELS: dict[str, Callable[[], tuple[Any, Any]]] = {
    **{name: functools.partial(_of_transformers, name) for name in ("bert", "llama", "gpt2")},
    "vit": lambda: _of_timm("vit_tiny_patch16_224", 16, img_size=16, embed_dim=16, depth=LAYERS, num_heads=2),
    "resnet": lambda: _of_timm("resnet18", 32, channels=(4, 4, 4, 4), stem_width=4, stem_type="deep"),
}


def _step(model: Any, x: Any) -> None:
    with torch.set_grad_enabled(model.training):
        y = model(x)[0]
    if model.training:
        model.zero_grad()
        y.sum().backward()


def _least_times(models: Sequence[Any], x: Any) -> list[float]:
    """Of this thread, in microseconds. The models take turns."""
    least = [math.inf] * len(models)
    for _ in range(ROUNDS):
        for index, model in enumerate(models):
            for _ in range(2):
                start = time.thread_time()
                _step(model, x)
                least[index] = min(least[index], (time.thread_time() - start) * 1e6)
    return least


def main() -> None:
    torch.set_num_threads(1)
    print("model,mode,stock_us,optimised_us,ratio")
    for name, make in MODELS.items():
        stock, x = make()
        pair = stock, lightop.torch.optimize(copy.deepcopy(stock))
        for mode in ("training", "inference"):
            before, after = _least_times([model.train(mode == "training") for model in pair], x)
            print(f"{name},{mode},{before:.0f},{after:.0f},{after / before:.2f}", flush=True)


if __name__ == "__main__":
    main()
