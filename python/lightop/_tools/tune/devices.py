"""Memory and a clock on each kind of device, without a framework."""

import ctypes
import time
from collections.abc import Callable
from ctypes import byref, c_float, c_size_t, c_uint64, c_void_p
from typing import Any

from lightop._core import abi

_POISON = 0xFF  # NaN in every float format
_ALIGNMENT = 64


class Cpu:
    """Memory lasts until `release`."""

    kind = "cpu"

    def __init__(self) -> None:
        self.blocks: list[Any] = []

    def context(self) -> abi.CContext:
        return abi.CContext(device=abi.DEVICES.index(self.kind))

    def allocate(self, size: int) -> int:
        self.blocks.append(ctypes.create_string_buffer(size + _ALIGNMENT))
        return ctypes.addressof(self.blocks[-1]) // _ALIGNMENT * _ALIGNMENT + _ALIGNMENT

    def release(self) -> None:
        self.blocks.clear()

    def write(self, address: int, data: bytes) -> None:
        ctypes.memmove(address, data, len(data))

    def read(self, address: int, size: int) -> bytes:
        return bytes((ctypes.c_char * size).from_address(address))

    def poison(self, address: int, size: int) -> None:
        ctypes.memset(address, _POISON, size)

    def seconds(self, run: Callable[[], None]) -> float:
        started = time.perf_counter()
        run()
        return time.perf_counter() - started


class Cuda(Cpu):
    """The first visible device, through the driver."""

    kind = "cuda"
    _FLUSH_BYTES = 256 << 20

    def __init__(self) -> None:
        super().__init__()
        if abi.is_hip():
            raise ValueError("a HIP build can tune only its CPU kernels")
        if abi.library().lightop_check_cuda_device(0) != 0:
            raise ValueError(abi.library().lightop_last_error().decode())
        self.driver = ctypes.CDLL("libcuda.so.1")
        context = c_void_p()
        self._call("cuDevicePrimaryCtxRetain", byref(context), 0)
        self._call("cuCtxSetCurrent", context)
        self.events = c_void_p(), c_void_p()
        for event in self.events:
            self._call("cuEventCreate", byref(event), 0)
        self.flush = self.allocate(self._FLUSH_BYTES)
        self.blocks.clear()  # it outlasts each problem

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self.driver, name)(*arguments):
            raise OSError(f"the CUDA driver's {name} failed with error {status}")

    def allocate(self, size: int) -> int:
        address = c_uint64()
        self._call("cuMemAlloc_v2", byref(address), c_size_t(max(size, 1)))
        self.blocks.append(address)
        return address.value

    def release(self) -> None:
        while self.blocks:
            self._call("cuMemFree_v2", self.blocks.pop())

    def write(self, address: int, data: bytes) -> None:
        self._call("cuMemcpyHtoD_v2", c_uint64(address), data, c_size_t(len(data)))

    def read(self, address: int, size: int) -> bytes:
        data = ctypes.create_string_buffer(size)
        self._call("cuMemcpyDtoH_v2", data, c_uint64(address), c_size_t(size))
        return data.raw

    def poison(self, address: int, size: int) -> None:
        self._call("cuMemsetD8_v2", c_uint64(address), _POISON, c_size_t(size))

    def seconds(self, run: Callable[[], None]) -> float:
        # This empties the L2, and gives the host time to get ahead.
        self.poison(self.flush, self._FLUSH_BYTES)
        self._call("cuEventRecord", self.events[0], None)
        run()
        self._call("cuEventRecord", self.events[1], None)
        self._call("cuEventSynchronize", self.events[1])
        milliseconds = c_float()
        self._call("cuEventElapsedTime", byref(milliseconds), *self.events)
        return milliseconds.value / 1e3


DEVICES: dict[str, type[Cpu]] = {"cpu": Cpu, "cuda": Cuda}
