"""Paddle."""

import os
from typing import Any

import paddle

from lightop._core.formula import Extents

from .host import Host, Step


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

    def random(self, shape: Extents, dtype: Any) -> Any:
        return paddle.randn(shape).astype(dtype)

    def from_numpy(self, array: Any) -> Any:
        return paddle.to_tensor(array)

    def leaf(self, tensor: Any) -> Any:
        tensor.stop_gradient = False
        return tensor

    def synchronize(self) -> None:
        if self.device == "cuda":
            paddle.device.synchronize()

    def copier(self, source: Any) -> Step:
        target = source.clone()
        return lambda: paddle.assign(source, target)


HOST = PaddleHost
