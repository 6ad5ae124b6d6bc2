"""Paddle. It has no RMS norm on the CPU, so its eager peer composes one."""

import os
from collections.abc import Sequence
from typing import Any

import paddle

from .host import Host, Step
from .workloads import Shape


class PaddleHost(Host):
    framework = "paddle"
    cpu_dtypes = ("float32",)

    def __init__(self, device: str | None, threads: int | None) -> None:
        super().__init__(device, threads)
        paddle.set_device("gpu" if self.device == "cuda" else "cpu")

    def has_gpu(self) -> bool:
        return bool(paddle.device.cuda.device_count())

    def use_threads(self, threads: int | None) -> int:
        threads = threads or int(os.environ.get("OMP_NUM_THREADS", "1"))
        paddle.base.core.set_num_threads(threads)
        return threads

    def gpu_name(self) -> str:
        return str(paddle.device.cuda.get_device_name())

    def seed(self, seed: int) -> None:
        paddle.seed(seed)

    def random(self, shape: Shape, dtype: str) -> Any:
        return paddle.randn(shape).astype(dtype)

    def integers(self, array: Any) -> Any:
        return paddle.to_tensor(array)

    def leaf(self, tensor: Any, dtype: str) -> Any:
        tensor = tensor.astype(dtype).detach()
        tensor.stop_gradient = False
        return tensor

    def gradients(self, output: Any, inputs: list[Any], incoming: Any) -> Sequence[Any]:
        return list(paddle.grad(output, inputs, incoming))

    def synchronize(self) -> None:
        if self.device == "cuda":
            paddle.device.synchronize()

    def conv3x3(self, x: Any, weight: Any, bias: Any) -> Any:
        groups = x.shape[-1] // weight.shape[1]
        return self.functional.conv2d(x, weight, bias, padding=1, groups=groups, data_format="NHWC")

    def linear(self, x: Any, weight: Any) -> Any:
        return paddle.matmul(x, weight, transpose_y=True)

    def ctc_loss(self, logits: Any, targets: Any, logit_lengths: Any, target_lengths: Any) -> Any:
        lengths = logit_lengths.astype("int64"), target_lengths.astype("int64")
        return self.functional.ctc_loss(self.widened(logits), targets, *lengths, reduction="none")

    def rnnt_loss(self, logits: Any, targets: Any, logit_lengths: Any, target_lengths: Any) -> Any:
        # Only its GPU kernel applies the log-softmax itself.
        x = self.widened(logits) if self.device == "cuda" else self.functional.log_softmax(self.widened(logits), -1)
        options = {"fastemit_lambda": 0.0, "reduction": "none"}
        return self.functional.rnnt_loss(x, targets, logit_lengths, target_lengths, **options)

    def copier(self, source: Any) -> Step:
        target = source.clone()
        return lambda: paddle.assign(source, target)


HOST = PaddleHost
