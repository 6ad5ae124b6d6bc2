"""A convolution with random data, made from the key by which the core names it."""

import ctypes
import math
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_size_t
from dataclasses import dataclass

import numpy as np

from lightop._core import abi
from lightop._ops import OPS

from .devices import Cpu

_ELEMENT_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}
# Of the result's largest value: one rounding of the result, or float32 sums in another order.
_TOLERANCES = {"float32": 1e-4, "float16": 2.0**-9, "bfloat16": 2.0**-6}


@dataclass(frozen=True)
class Problem:
    device: str
    dtype: str
    fields: dict[str, int]

    @staticmethod
    def from_key(key: str) -> "Problem":
        _kernel, device, _hardware, dtype, *fields = key.split()
        return Problem(device, dtype, {name: int(value) for name, value in (field.split("=") for field in fields)})

    def __str__(self) -> str:
        text = "{batch}x{height}x{width}x{in} to {out}, {kernel_h}x{kernel_w}, stride {stride_h}, {groups} groups"
        return f"{self.device} {self.dtype} {text.format_map(self.fields)}"

    def shapes(self) -> list[tuple[int, ...]]:
        """Of x, the weight and the result, in the order of memory."""
        f = self.fields
        taps, lanes = (f["kernel_h"], f["kernel_w"], f["in"] // f["groups"]), f["lanes"]
        weight = (-(-f["out"] // lanes), *taps, lanes) if lanes else (f["out"], *taps)
        return [
            (f["batch"], f["height"], f["width"], f["in"]),
            weight,
            (f["batch"], f["out_height"], f["out_width"], f["out"]),
        ]

    def attributes(self) -> dict[str, int]:
        f = self.fields

        def end_padding(axis: str, size: str, start: str) -> int:
            reach = (f[f"out_{size}"] - 1) * f[f"stride_{axis}"] + (f[f"kernel_{axis}"] - 1) * f[f"dilation_{axis}"] + 1
            return max(reach - f[size] - f[start], 0)

        given = ("stride_h", "stride_w", "dilation_h", "dilation_w", "pad_top", "pad_left", "groups")
        return {
            **{name: f[name] for name in given},
            "pad_bottom": end_padding("h", "height", "pad_top"),
            "pad_right": end_padding("w", "width", "pad_left"),
            "channel_axis": -1,
            **({"out_channels": f["out"]} if f["lanes"] else {}),
        }


@contextmanager
def on_trial(tactic: str) -> Iterator[None]:
    """This thread's calls run that tactic or, given "", the rule's choice."""
    abi.library().lightop_private_trial(tactic.encode())
    try:
        yield
    finally:
        abi.library().lightop_private_trial(None)


def last_trial() -> tuple[str, list[str]]:
    """The key and the tactics of this thread's last call in a trial that has ended."""
    function = abi.library().lightop_private_trial
    function.restype = ctypes.c_char_p
    key, *tactics = function(None).decode().split("\n")
    return key, tactics


class Convolution:
    def __init__(self, problem: Problem, device: Cpu) -> None:
        self.device, self.dtype, self.tolerance = device, problem.dtype, _TOLERANCES[problem.dtype]
        generator = np.random.default_rng(0)
        shapes = problem.shapes()
        x, weight, self.result, bias = (self._tensor(shape, generator) for shape in (*shapes, shapes[2][3:]))
        residual = self._tensor(shapes[2], generator) if problem.fields["residual"] else None
        self.result_bytes = math.prod(shapes[2]) * _ELEMENT_BYTES[self.dtype]
        if not problem.fields["lanes"]:
            # A plain weight's axes are [out, in, kh, kw].
            for values in (weight.shape, weight.strides):
                values[1:4] = values[3], values[1], values[2]
        op = OPS["conv2d_packed" if problem.fields["lanes"] else "conv2d_bias_act"]
        self.call = abi.make_call(op, [x, weight, bias, residual], [self.result], problem.attributes())
        self.context = device.context()
        with on_trial(""):
            self.reserve_workspace()
        self.key, self.tactics = last_trial()

    def _tensor(self, shape: tuple[int, ...], generator: np.random.Generator) -> abi.CTensor:
        values = generator.random(shape, np.float32) - np.float32(0.5)
        data = (
            (values.view(np.uint32) >> 16).astype(np.uint16) if self.dtype == "bfloat16" else values.astype(self.dtype)
        )
        tensor = abi.TensorType(shape, self.dtype).view()
        tensor.strides[: len(shape)] = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        tensor.data = address = self.device.allocate(data.nbytes)
        self.device.write(address, data.tobytes())
        return tensor

    def reserve_workspace(self) -> None:
        needed = c_size_t()
        abi.check(abi.library().lightop_workspace_size(byref(self.call), byref(self.context), byref(needed)))
        if needed.value > self.context.workspace_size:
            self.context.workspace, self.context.workspace_size = self.device.allocate(needed.value), needed.value

    def run(self) -> None:
        abi.check(abi.library().lightop_run(byref(self.call), byref(self.context)))

    def fresh_result(self) -> np.ndarray:
        """What the tactic on trial writes. Whatever it leaves unwritten is NaN."""
        self.reserve_workspace()
        self.device.poison(self.result.data, self.result_bytes)
        self.run()
        data = self.device.read(self.result.data, self.result_bytes)
        if self.dtype == "bfloat16":
            return (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).view(np.float32)
        return np.frombuffer(data, self.dtype).astype(np.float32)
