"""Blocks before and after `optimize`, on Paddle's or OneFlow's CPU kernels. A training step is forward and backward."""

import functools
import importlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from lightop._tools.bench.contests import shape_text
from lightop._tools.bench.host import Host, Step
from lightop._tools.bench.runner import Contest, Entrant

Models = dict[str, tuple[Callable[[], Any], tuple[int, ...]]]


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


def paddle_step(paddle: Any, model: Any, x: Any, graph: bool) -> Step:
    run = paddle.jit.to_static(model, full_graph=True) if graph else model
    return (lambda: run(x).sum().backward()) if model.training else paddle.no_grad()(lambda: run(x))


def oneflow_step(flow: Any, model: Any, x: Any, graph: bool) -> Step:
    def step(module: Any, x: Any) -> Any:
        with flow.set_grad_enabled(model.training):
            loss = module(x).sum()
        if model.training:
            loss.backward()
        return loss

    class Graph(flow.nn.Graph):  # type: ignore[name-defined]
        def build(self, x: Any) -> Any:
            return step(self.model, x)

    compiled: Any = Graph()
    compiled.model = model
    if model.training:
        compiled.add_optimizer(flow.optim.SGD(model.parameters(), 0.0))

    return functools.partial(compiled, x) if graph else functools.partial(step, model, x)


def blocks(host: Host) -> Iterator[Contest]:
    """Eagerly, and then under to_static or in an nn.Graph."""
    library = host.library
    models, make_step = (paddle_models, paddle_step) if host.framework == "paddle" else (oneflow_models, oneflow_step)

    def entrants(make: Callable[[], Any], shape: tuple[int, ...], training: bool, graph: bool) -> list[Entrant]:
        pair, x = {"eager": make(), "lightop": host.api.optimize(make())}, library.randn(shape)
        for model in pair.values():
            model.train() if training else model.eval()
        return [Entrant(name, make_step(library, model, x, graph)) for name, model in pair.items()]

    for graph, (name, (make, shape)), training in itertools.product(
        (False, True), models(library).items(), (True, False)
    ):
        label = f"{shape_text(shape)} {'training' if training else 'inference'}{' graph' * graph}"
        yield Contest(name, label, "float32", functools.partial(entrants, make, shape, training, graph))
