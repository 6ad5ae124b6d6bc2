"""DTensors, for the functions that place their own work. Only the first of them imports `dtensor`."""

from typing import Any

from torch import Tensor

from lightop._core.splitting import Layout, Splitting


class TorchSplitting(Splitting):
    def layout(self, tensor: Tensor) -> Layout:
        if type(tensor).__name__ != "DTensor":
            return ()
        from . import dtensor

        return dtensor.layout_of(tensor)

    def mesh_shape(self, tensor: Any) -> tuple[int, ...]:
        return tuple([tensor.device_mesh.size(dimension) for dimension in range(tensor.device_mesh.ndim)])

    def part(self, tensor: Tensor, layout: Layout, gradient: Layout, beside: Any) -> Any:
        from . import dtensor

        if getattr(tensor, "device_mesh", beside.device_mesh) != beside.device_mesh:
            raise ValueError("lightop: all DTensors of a call must be on the same device mesh")
        return dtensor.local_parts([tensor], [(layout, gradient)], beside.device_mesh)[0]

    def whole(self, part: Tensor, shape: tuple[int, ...], layout: Layout, beside: Any) -> Tensor:
        from . import dtensor

        return dtensor.whole(part.contiguous(), (shape, dtensor.dense_strides(shape), layout), beside.device_mesh)


splitting = TorchSplitting()
