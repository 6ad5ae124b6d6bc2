"""Times stock against optimised models on Paddle's or OneFlow's CPU kernels, and prints CSV.

Usage: python benchmarks/optimize_cpu.py paddle|oneflow [--graph] [--only NAME]

The two models take turns, and each figure is the fastest of its steps. A training step is forward and backward.
"""

import argparse
import importlib
import time
import warnings
from collections.abc import Callable
from typing import Any

Models = dict[str, tuple[Callable[[], Any], tuple[int, ...]]]
SECONDS_PER_ROW, FEWEST_TURNS = 0.8, 12


def paddle_models(paddle: Any) -> Models:
    nn = paddle.nn

    def encoder(width: int) -> Any:
        return nn.TransformerEncoderLayer(width, 4, 4 * width, activation="gelu", act_dropout=0.0)

    def unet_stage() -> Any:
        return nn.Sequential(nn.GroupNorm(8, 32), nn.Silu(), nn.Conv2D(32, 32, 3, padding=1))

    return {
        "one-token encoder layer": (lambda: encoder(64), (1, 1, 64)),
        "tiny encoder layer": (lambda: encoder(64), (2, 16, 64)),
        "small encoder layer": (lambda: encoder(128), (4, 64, 128)),
        "encoder layer": (lambda: encoder(256), (8, 128, 256)),
        "ResNet block": (lambda: paddle.vision.models.resnet.BasicBlock(32, 32), (32, 32, 32, 32)),
        "group norm + SiLU + conv": (unet_stage, (8, 32, 32, 32)),
    }


def oneflow_models(flow: Any) -> Models:
    nn = flow.nn
    vit, resnet = (importlib.import_module(f"flowvision.models.{name}") for name in ("vision_transformer", "resnet"))

    def unet_stage() -> Any:
        return nn.Sequential(nn.GroupNorm(8, 32), nn.SiLU(), nn.Conv2d(32, 32, 3, padding=1))

    return {
        "tiny ViT block": (lambda: vit.Block(64, 4), (2, 16, 64)),
        "ViT block": (lambda: vit.Block(256, 4), (4, 64, 256)),
        "ResNet block": (lambda: resnet.BasicBlock(32, 32), (4, 32, 32, 32)),
        "group norm + SiLU + conv": (unet_stage, (4, 32, 32, 32)),
    }


def paddle_step(paddle: Any, model: Any, x: Any, graph: bool) -> Callable[[], object]:
    run = paddle.jit.to_static(model, full_graph=True) if graph else model
    return (lambda: run(x).sum().backward()) if model.training else paddle.no_grad()(lambda: run(x))


def oneflow_step(flow: Any, model: Any, x: Any, graph: bool) -> Callable[[], object]:
    def step(module: Any, x: Any) -> Any:
        with flow.set_grad_enabled(model.training):
            loss = module(x).sum()
        if model.training:
            loss.backward()
        return loss

    class Graph(flow.nn.Graph):  # type: ignore[name-defined]
        def build(self, x: Any) -> Any:
            return step(self.model, x)

    compiled = Graph()
    compiled.model = model
    if model.training:
        compiled.add_optimizer(flow.optim.SGD(model.parameters(), 0.0))

    def finished() -> None:
        compiled(x) if graph else step(model, x)
        flow._oneflow_internal.eager.Sync()

    return finished


def fastest(steps: list[Callable[[], object]]) -> list[float]:
    for step in steps:
        step()
    turns: list[list[float]] = []
    deadline = time.perf_counter() + SECONDS_PER_ROW
    while len(turns) < FEWEST_TURNS or time.perf_counter() < deadline:
        turns.append([])
        for step in steps:
            start = time.perf_counter()
            step()
            turns[-1].append(time.perf_counter() - start)
    return [min(times) for times in zip(*turns, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("framework", choices=["paddle", "oneflow"])
    parser.add_argument("--graph", action="store_true", help="under to_static, or in an nn.Graph")
    parser.add_argument("--only", default="", help="the models whose names contain this")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    library, api = (importlib.import_module(prefix + options.framework) for prefix in ("", "lightop."))
    models, make_step = (
        (paddle_models, paddle_step) if options.framework == "paddle" else (oneflow_models, oneflow_step)
    )

    print("framework,mode,model,input,step,stock_ms,optimised_ms,speedup")
    for name, (make, shape) in models(library).items():
        for training in (True, False) if options.only in name else ():
            pair, x = (make(), api.optimize(make())), library.randn(shape)
            for model in pair:
                model.train() if training else model.eval()
            stock, fused = fastest([make_step(library, model, x, options.graph) for model in pair])
            labels = options.framework, "graph" if options.graph else "eager", name, "x".join(map(str, shape))
            figures = f"{stock * 1e3:.3f}", f"{fused * 1e3:.3f}", f"{stock / fused:.2f}"
            print(*labels, "training" if training else "inference", *figures, sep=",", flush=True)


if __name__ == "__main__":
    main()
