"""Calls lightop.h directly. Every output and workspace is poisoned and has guard bytes round it."""

import importlib.util
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_size_t

import numpy as np

from lightop._core import abi
from lightop._core.abi import CContext
from lightop._core.declaration import DTYPES, FOR_BACKWARD, Attr
from lightop._ops import OPS
from tests.drivers import Driver
from tests.oracle.arrays import FP8, FP8_MAGNITUDES, Array
from tests.oracle.comparison import Result

GUARD_BYTES = 256
POISON = 0xFF  # NaN in every float format


def emulated_cards():
    """By device index; see tests/emulator/runtime.cpp."""
    return ("small_gfx906",) if abi.is_hip() else ("tiny_ampere", "small_hopper", "h100")


@abi.PARALLEL_FOR
def backwards_on_three_threads(_pool, count, task, closure):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda index: task(closure, index), reversed(range(count))))


def encode(values, dtype):
    if dtype == "bfloat16":
        return np.array(np.array(values, np.float32).view(np.uint32) >> 16, np.uint16, order="C")
    if dtype == FP8:
        return np.array(np.searchsorted(FP8_MAGNITUDES, np.abs(values)) + 128 * np.signbit(values), np.uint8, order="C")
    if dtype == "bool":
        return np.array(values != 0, order="C")
    return np.array(values, dtype, order="C")


def decode(raw, dtype):
    if dtype == "bfloat16":
        return (raw.view(np.uint16).astype(np.uint32) << 16).view(np.float32).astype(np.float64)
    if dtype == FP8:
        return np.append(FP8_MAGNITUDES, np.nan)[raw & 127] * np.where(raw & 128, -1, 1)
    return raw.view(dtype).astype(np.float64)


def viewed(stored, steps):
    functions = {"index": np.ndarray.__getitem__, "permute": np.transpose, "expand": np.broadcast_to}
    for step, argument in steps:
        stored = functions.get(step, np.reshape)(stored, argument)
    return stored


def read_update(array, buffer):
    """The new values of an input. The gaps between its elements must still hold their NaN."""
    stored, steps = array.storage()
    now = decode(buffer.read(), array.dtype).reshape(stored.shape)
    values = viewed(now, steps).copy()
    viewed(now, steps)[...] = np.nan
    assert np.isnan(now).all(), "memory between an input's elements was written"
    return Array(values, array.dtype)


class Buffer:
    """Bytes on a device, `shift` past an aligned address. Inputs have no guards, so a sanitizer sees stray reads."""

    def __init__(self, device, contents, guard=0, shift=0):
        self.start, self.size = guard + shift, contents.nbytes
        self.initial = np.full(self.start + self.size + guard, POISON, np.uint8)
        self.initial[self.start : self.start + self.size] = contents.reshape(-1).view(np.uint8)
        if device == "cuda":
            import torch

            memory = torch.from_numpy(self.initial).cuda()
            self.address, self.download = memory.data_ptr() + self.start, lambda: memory.cpu().numpy()
        else:
            memory = self.initial.copy()
            self.address, self.download = memory.ctypes.data + self.start, memory.copy

    def read(self):
        now, end = self.download(), self.start + self.size
        assert (now[: self.start] == POISON).all(), "bytes before a buffer were written"
        assert (now[end:] == POISON).all(), "bytes after a buffer were written"
        return now[self.start : end].copy()

    def assert_untouched(self):
        assert (self.download() == self.initial).all(), "memory that is not an output was written"


class UnwrittenBuffer:
    """A workspace of which only the guards are written or read, since to initcheck poison is a value like any other."""

    def __init__(self, device, size, guard, shift):
        import torch

        memory = torch.empty(guard + shift + size + guard, dtype=torch.uint8, device=device)
        self.guards = [part.fill_(POISON) for part in (memory[: guard + shift], memory[-guard:])]
        self.address = memory.data_ptr() + guard + shift

    def read(self):
        assert all((guard.cpu() == POISON).all() for guard in self.guards), "bytes beside a buffer were written"


class CDriver(Driver):
    poisons_workspace = True

    @classmethod
    def devices(cls):
        usable = abi.library().lightop_check_cuda_device(0) == 0 and importlib.util.find_spec("torch")
        return ["cpu", "cuda"] if usable else ["cpu"]

    @classmethod
    def modes(cls, device):
        if device == "cpu":
            return abi.CPU_ISAS[1 : abi.library().lightop_cpu_isa() + 1]
        return emulated_cards() if device == "emulated" else ("auto",)

    def context(self, **fields):
        if self.device == "emulated":
            return CContext(device=abi.DEVICES.index("cuda"), device_index=emulated_cards().index(self.mode), **fields)
        if self.device == "cuda":
            import torch

            fields = {"stream": torch.cuda.current_stream().cuda_stream} | fields  # which the buffers are copied on
        return CContext(device=abi.DEVICES.index(self.device), cpu_isa=abi.CPU_ISAS.index(self.mode), **fields)

    def upload(self, array):
        stored, steps = array.storage()
        encoded = encode(stored, array.dtype)
        view = viewed(encoded, steps)
        buffer = Buffer(self.device, encoded)
        tensor = abi.TensorType(array.shape, array.dtype).view()
        tensor.data = buffer.address + view.ctypes.data - encoded.ctypes.data
        tensor.strides[: view.ndim] = [stride // view.itemsize for stride in view.strides]
        return tensor, buffer

    def call(self, op, arrays, attrs, misalign_outputs=False, **context_fields):
        """Runs one declared op. Returns, by name, the outputs that it produces and the inputs that it updates."""
        core = abi.library()
        uploaded = {name: self.upload(array) for name, array in arrays.items() if array is not None}
        outputs = {output.name: abi.CTensor() for output in op.outputs}
        inputs = [uploaded[t.name][0] if t.name in uploaded else None for t in op.inputs]
        call = abi.make_call(op, inputs, list(outputs.values()), attrs)
        abi.check(core.lightop_infer(byref(call)))

        context, needed = self.context(**context_fields), c_size_t()
        abi.check(core.lightop_workspace_size(byref(call), byref(context), byref(needed)))
        if self.poisons_workspace:
            workspace = Buffer(self.device, np.full(needed.value, POISON, np.uint8), GUARD_BYTES, shift=1)
        else:
            workspace = UnwrittenBuffer(self.device, needed.value, GUARD_BYTES, shift=1)
        context.workspace, context.workspace_size = workspace.address, needed.value
        buffers = {}
        for name, tensor in outputs.items():
            if tensor.dtype:
                dtype = DTYPES[tensor.dtype]
                unwritten = np.iinfo(dtype).min if "int" in dtype else np.nan  # no kernel gives either by choice
                blank = encode(np.full(tensor.shape[: tensor.rank], unwritten), dtype)
                buffers[name] = Buffer(self.device, blank, GUARD_BYTES, blank.itemsize * misalign_outputs)
                tensor.data = buffers[name].address
        abi.check(core.lightop_run(byref(call), byref(context)))

        verdict = abi.CVerdict()
        abi.check(core.lightop_tell(byref(call), context.device, byref(verdict)))
        assert verdict.profitable or verdict.reason, "the teller declines without a reason"

        workspace.read()
        mutable = {tensor.name for tensor in op.inputs if tensor.mutable}
        results = {name: read_update(arrays[name], uploaded[name][1]) for name in mutable & uploaded.keys()}
        for name in uploaded.keys() - mutable:
            uploaded[name][1].assert_untouched()
        for name, buffer in buffers.items():
            dtype, shape = DTYPES[outputs[name].dtype], outputs[name].shape[: outputs[name].rank]
            strides = [8 * stride for stride in outputs[name].strides[: len(shape)]]
            results[name] = Array(np.lib.stride_tricks.as_strided(decode(buffer.read(), dtype), shape, strides), dtype)
        return results

    def run(self, case, **settings):
        case = case.declared
        name, options = case.spec.lower(case)
        op, packed = OPS[name], {key: value for key, value in options.items() if isinstance(value, Array)}
        attrs = {key: value for key, value in options.items() if key not in packed}
        if not attrs.pop("training", True) and 0 <= attrs["p"] <= 1:
            attrs["p"] = 0.0
        if "seed" in attrs:
            attrs["fixed_seed"] = attrs.pop("seed")
        if FOR_BACKWARD in op.attrs:
            attrs["for_backward"] = bool(case.wanted)
        produced = self.call(op, packed | case.tensors, attrs, **settings)
        visible = [
            output.name
            for output in op.outputs
            if (op.backward is None and output.name in produced)
            or (output.differentiable is True and output.name in produced)
            or (isinstance(output.differentiable, Attr) and attrs.get(output.differentiable.name))
        ]
        result = Result([produced[name] for name in visible], {}, {name: produced[name] for name in case.updated})
        if case.wanted:
            known = (
                packed | case.tensors | produced | {f"grad_{n}": g for n, g in zip(visible, case.grads, strict=True)}
            )
            backward_attrs = {a.name: attrs[a.name] for a in op.gradient.attrs if a.name in attrs}
            backward_attrs |= {f"grad_{name}_dtype": case.tensors[name].dtype for name in case.wanted}
            grads = self.call(
                op.gradient, {t.name: known.get(t.name) for t in op.gradient.inputs}, backward_attrs, **settings
            )
            unreached = {t.name for y in op.outputs if known.get(f"grad_{y.name}") is None for t in y.own_inputs}
            result.grads = {
                name: Array(np.zeros(array.shape), array.dtype) if name in unreached else grads.pop(f"grad_{name}")
                for name in case.wanted
                for array in [case.tensors[name]]
            }
            assert not grads, "a gradient that was not wanted was made"
        return result


DRIVER = CDriver
