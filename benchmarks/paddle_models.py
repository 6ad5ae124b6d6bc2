"""Models to export for Paddle Inference, with random weights."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import paddle
from paddle import nn
from paddle.base.layer_helper import LayerHelper
from paddle.nn import functional
from paddle.vision import models

VOCABULARY = 4000


def conv_bn(channels: int, filters: int, size: int, stride: int = 1, groups: int = 1, act: Any = nn.Identity) -> Any:
    conv = nn.Conv2D(channels, filters, size, stride, size // 2, groups=groups, bias_attr=False)
    return nn.Sequential(conv, nn.BatchNorm2D(filters), act())


class Sigmoid(nn.Layer):
    """Paddle's own can no longer be saved in a .pdmodel file."""

    def forward(self, x: Any) -> Any:
        if paddle.framework.in_dynamic_or_pir_mode():
            return functional.sigmoid(x)
        helper = LayerHelper("sigmoid")
        y = helper.create_variable_for_type_inference(x.dtype)
        helper.append_op(type="sigmoid", inputs={"X": x}, outputs={"Out": y})
        return y


class SqueezeExcite(nn.Layer):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.squeeze, self.excite = nn.Conv2D(channels, channels // 4, 1), nn.Conv2D(channels // 4, channels, 1)

    def forward(self, x: Any) -> Any:
        squeezed = functional.relu(self.squeeze(functional.adaptive_avg_pool2d(x, 1)))
        return x * functional.hardsigmoid(self.excite(squeezed), slope=0.2, offset=0.5)


class InvertedResidual(nn.Layer):
    def __init__(self, channels: int, middle: int, filters: int, size: int, stride: int, act: Any) -> None:
        super().__init__()
        self.adds_input = stride == 1 and channels == filters
        self.body = nn.Sequential(
            conv_bn(channels, middle, 1, act=act),
            conv_bn(middle, middle, size, stride, groups=middle, act=act),
            conv_bn(middle, filters, 1),
        )

    def forward(self, x: Any) -> Any:
        return x + self.body(x) if self.adds_input else self.body(x)


class GatedConv(nn.Layer):
    def __init__(self, channels: int, filters: int, size: int) -> None:
        super().__init__()
        self.conv = nn.Conv2D(channels, filters, size, padding=size // 2, bias_attr=False)
        self.gate = SqueezeExcite(filters)

    def forward(self, x: Any) -> Any:
        y = self.conv(x)
        return y + self.gate(y)


class TextDetector(nn.Layer):
    """Shaped like PaddleOCR's detector: a half-width MobileNetV3, a gated feature pyramid and a probability map."""

    # Each block's middle and output channels, kernel size and stride.
    STAGES = (
        ((8, 8, 3, 1), (32, 16, 3, 2), (40, 16, 3, 1)),
        ((40, 24, 5, 2), (64, 24, 5, 1), (64, 24, 5, 1)),
        ((120, 40, 3, 2), (104, 40, 3, 1), (96, 40, 3, 1), (96, 40, 3, 1), (240, 56, 3, 1), (336, 56, 3, 1)),
        ((336, 80, 5, 2), (480, 80, 5, 1), (480, 80, 5, 1)),
    )

    def __init__(self) -> None:
        super().__init__()
        self.stem, self.stages, channels = conv_bn(3, 8, 3, 2, act=nn.Hardswish), nn.LayerList(), 8
        for depth, stage in enumerate(self.STAGES):
            blocks = nn.Sequential()
            for middle, filters, size, stride in stage:
                act = nn.ReLU if depth < 2 else nn.Hardswish
                blocks.append(InvertedResidual(channels, middle, filters, size, stride, act))
                channels = filters
            self.stages.append(blocks)
        self.stages[-1].append(conv_bn(channels, 480, 1, act=nn.Hardswish))
        self.laterals = nn.LayerList([GatedConv(width, 96, 1) for width in (16, 24, 56, 480)])
        self.smoothers = nn.LayerList([GatedConv(96, 24, 3) for _ in self.STAGES])
        self.head = nn.Sequential(
            conv_bn(96, 24, 3, act=nn.ReLU),
            *(nn.Conv2DTranspose(24, 24, 2, 2), nn.BatchNorm2D(24), nn.ReLU()),
            *(nn.Conv2DTranspose(24, 1, 2, 2), Sigmoid()),
        )

    def forward(self, x: Any) -> Any:
        def enlarged(image: Any, factor: int) -> Any:
            return functional.upsample(image, scale_factor=factor, mode="nearest", align_mode=1)

        x, levels = self.stem(x), []
        for depth, stage in enumerate(self.stages):
            x = stage(x)
            levels.append(self.laterals[depth](x))
        for depth in (2, 1, 0):
            levels[depth] = levels[depth] + enlarged(levels[depth + 1], 2)
        maps = [enlarged(self.smoothers[depth](levels[depth]), 2**depth) for depth in (3, 2, 1)]
        return self.head(paddle.concat([*maps, self.smoothers[0](levels[0])], axis=1))


class Encoder(nn.Layer):
    """Shaped like ERNIE 3.0 medium."""

    def __init__(self, width: int = 768) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(VOCABULARY, width), nn.Embedding(512, width)
        self.norm, self.pooler = nn.LayerNorm(width), nn.Linear(width, width)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(width, 12, 4 * width, activation="gelu"), 6)

    def forward(self, ids: Any) -> Any:
        mask = paddle.unsqueeze((ids == 0).astype("float32") * -1e4, [1, 2])
        places = paddle.cumsum(paddle.ones_like(ids), 1) - 1
        tokens = self.encoder(self.norm(self.words(ids) + self.places(places)), mask)
        return tokens, paddle.tanh(self.pooler(tokens[:, 0]))


# Each with the side of the image that it is timed on.
MODELS: dict[str, tuple[Callable[[], Any], int]] = {
    "mobilenet_v1": (models.mobilenet_v1, 224),
    "mobilenet_v2": (models.mobilenet_v2, 224),
    "mobilenet_v3_small": (models.mobilenet_v3_small, 224),
    "mobilenet_v3_large": (models.mobilenet_v3_large, 224),
    "shufflenet_v2": (models.shufflenet_v2_x1_0, 224),
    "resnet50": (models.resnet50, 224),
    "text_detector": (TextDetector, 640),
}


def calibrate(model: Any) -> Any:
    """With random weights and the batch norms' initial statistics, the outputs would be nearly zero."""
    for layer in model.sublayers():
        if isinstance(layer, nn.BatchNorm2D | nn.BatchNorm):
            layer._momentum = 0.0
    with paddle.no_grad():
        model(paddle.randn([4, 3, 96, 96]))
    model.eval()
    return model


def export(name: str, folder: Path, side: int | None) -> Path:
    """Saves the model for any batch size, and if `side` is None any image size. Returns the path less its suffix."""
    paddle.seed(0)
    model = calibrate(MODELS[name][0]())
    paddle.jit.save(model, str(folder / name), input_spec=[paddle.static.InputSpec([None, 3, side, side])])
    return folder / name
