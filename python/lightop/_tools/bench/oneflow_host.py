"""OneFlow."""

import os
from typing import Any

import oneflow as flow

from lightop._core.formula import Extents

from .host import Host


class OneFlowHost(Host):
    framework = "oneflow"
    cpu_dtypes = ("float32",)

    def has_gpu(self) -> bool:
        return bool(flow.cuda.is_available())

    def use_threads(self, threads: int | None) -> int:
        if threads:
            raise ValueError("OneFlow sizes its thread pool itself, so --threads cannot apply")
        return os.cpu_count() or 1

    def gpu_name(self) -> str:
        return str(flow.cuda.get_device_name())

    def random(self, shape: Extents, dtype: Any) -> Any:
        return flow.randn(shape, device=self.device).to(dtype)

    def synchronize(self) -> None:
        flow._oneflow_internal.eager.Sync()  # its CPU ops are asynchronous too


HOST = OneFlowHost
