"""OneFlow. It has no RMS norm or group norm on the CPU, so its eager peer composes them there."""

import os
from collections.abc import Sequence
from typing import Any

import oneflow as flow

from .host import Composed, Host
from .workloads import EPS, Shape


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

    def random(self, shape: Shape, dtype: str) -> Any:
        return flow.randn(*shape, device=self.device).to(getattr(flow, dtype))

    def leaf(self, tensor: Any, dtype: str) -> Any:
        return tensor.detach().to(getattr(flow, dtype)).requires_grad_()

    def gradients(self, output: Any, inputs: list[Any], incoming: Any) -> Sequence[Any]:
        return list(flow.autograd.grad(output, inputs, incoming))

    def synchronize(self) -> None:
        flow._oneflow_internal.eager.Sync()  # its CPU ops are asynchronous too

    def rms_norm(self, x: Any, weight: Any) -> Any:
        if self.device == "cpu":
            return super().rms_norm(x, weight)
        return flow._C.rms_norm(x, weight, tuple(weight.shape), EPS)

    def group_norm(self, x: Any, groups: int, weight: Any, bias: Any) -> Any:
        if self.device == "cpu":
            return Composed(self).group_norm(x, groups, weight, bias)
        return flow._C.group_norm(x, weight, bias, True, groups, EPS)

    def batch_norm(self, x: Any, running_mean: Any, running_var: Any, weight: Any, bias: Any) -> Any:
        return flow._C.normalization(x, running_mean, running_var, weight, bias, 1, EPS, 0.1, True)


HOST = OneFlowHost
