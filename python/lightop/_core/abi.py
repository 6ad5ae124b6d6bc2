"""lightop.h through ctypes, for the Python code that asks the core questions. Adapters call it from C++."""

import ctypes
import functools
from collections.abc import Mapping, Sequence
from ctypes import POINTER, c_char, c_char_p, c_double, c_int32, c_int64, c_size_t, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from .declaration import DTYPES, Op

LIBRARY_FOLDER = Path(__file__).parents[1] / "lib"
LIBRARY_PATH = LIBRARY_FOLDER / "liblightop.so"
MAX_RANK = 16
UNKNOWN = -1
DEVICES = ("cpu", "cuda")
CPU_ISAS = ("auto", "baseline", "avx2", "avx512")
_EXCEPTIONS = {1: ValueError, 2: TypeError}


class _Sized(ctypes.Structure):
    _fields_: ClassVar[Sequence[tuple[str, Any]]] = (("struct_size", c_size_t),)

    def __init__(self, **fields: Any) -> None:
        super().__init__(struct_size=ctypes.sizeof(self), **fields)


class CTensor(_Sized):
    _fields_ = (
        ("data", c_void_p),
        ("dtype", c_int32),
        ("rank", c_int32),
        ("shape", c_int64 * MAX_RANK),
        ("strides", c_int64 * MAX_RANK),
    )


class CAttr(_Sized):
    _fields_ = (("name", c_char_p), ("integer", c_int64), ("real", c_double))


class CCall(_Sized):
    _fields_ = (
        ("op", c_char_p),
        ("inputs", POINTER(POINTER(CTensor))),
        ("num_inputs", c_size_t),
        ("outputs", POINTER(POINTER(CTensor))),
        ("num_outputs", c_size_t),
        ("attrs", POINTER(POINTER(CAttr))),
        ("num_attrs", c_size_t),
    )


_TASK = ctypes.CFUNCTYPE(None, c_void_p, c_int64)
PARALLEL_FOR = ctypes.CFUNCTYPE(None, c_void_p, c_int64, _TASK, c_void_p)


class CContext(_Sized):
    _fields_ = (
        ("device", c_int32),
        ("device_index", c_int32),
        ("stream", c_void_p),
        ("workspace", c_void_p),
        ("workspace_size", c_size_t),
        ("parallel_for", PARALLEL_FOR),
        ("pool", c_void_p),
        ("cpu_isa", c_int32),
        ("shard_rank", c_int32),
        ("global_shape", POINTER(c_int64)),
        ("shard_offset", POINTER(c_int64)),
    )


class CVerdict(_Sized):
    _fields_ = (("supported", c_int32), ("profitable", c_int32), ("reason", c_char * 512))


@functools.cache
def library() -> ctypes.CDLL:
    if not LIBRARY_PATH.exists():
        raise ImportError(f"lightop's kernels are not built: {LIBRARY_PATH} is missing. In a clone, run: pip install .")
    try:
        core = ctypes.CDLL(str(LIBRARY_PATH))
    except OSError as error:
        raise ImportError(
            f"lightop cannot load its kernels: {error}. A wheel needs a glibc and a libstdc++ as new as those it was "
            "built with. Install lightop from source on this machine."
        ) from None
    for function in (core.lightop_last_error, core.lightop_version, core.lightop_cuda_archs):
        function.restype = c_char_p
    return core


def is_hip() -> bool:
    """Whether the device "cuda" is an AMD or Hygon card, as in PyTorch for ROCm."""
    return bool(library().lightop_cuda_archs().startswith(b"gfx"))


def check(status: int) -> None:
    if status != 0:
        raise _EXCEPTIONS.get(status, RuntimeError)(library().lightop_last_error().decode(errors="replace"))


def dtype_name(dtype: object) -> str:
    """The core's name for a framework's dtype, or for a name such as "float16"."""
    name = str(getattr(dtype, "__name__", dtype)).rpartition(".")[2].lower()
    return name if name in DTYPES[1:] else "other"


def device_kind(device: object) -> str:
    """The core's name for a framework's device, or for a name such as "gpu:0"."""
    kind = str(device).removeprefix("Place(").rstrip(")").partition(":")[0]
    return "cuda" if kind in ("gpu", "gpu_pinned") else kind


def device_code(kind: str) -> int:
    return DEVICES.index(kind) if kind in DEVICES else UNKNOWN


@dataclass(frozen=True)
class TensorType:
    """A tensor without its data. An extent of None is unknown."""

    shape: Sequence[int | None]
    dtype: str

    def view(self) -> CTensor:
        view = CTensor(dtype=DTYPES.index(self.dtype), rank=len(self.shape))
        for axis, extent in enumerate(self.shape[:MAX_RANK]):
            view.shape[axis] = UNKNOWN if extent is None else extent
        return view


def make_call(op: Op, inputs: Sequence[CTensor | None], outputs: Sequence[CTensor], attrs: Mapping[str, Any]) -> CCall:
    """The result keeps its arguments alive."""
    kinds = {attr.name: attr.kind for attr in op.attrs}

    def c_attr(name: str, value: Any) -> CAttr:
        if kinds.get(name) == "float":
            return CAttr(name=name.encode(), real=value)
        if kinds.get(name) == "dtype":
            value = 0 if value is None else DTYPES.index(dtype_name(value))
        return CAttr(name=name.encode(), integer=value)

    def array(element: Any, items: Sequence[Any]) -> Any:
        return (POINTER(element) * len(items))(*(None if item is None else ctypes.pointer(item) for item in items))

    return CCall(
        op=op.name.encode(),
        inputs=array(CTensor, inputs),
        num_inputs=len(inputs),
        outputs=array(CTensor, outputs),
        num_outputs=len(outputs),
        attrs=array(CAttr, [c_attr(name, value) for name, value in attrs.items()]),
        num_attrs=len(attrs),
    )


def _views(tensors: Sequence[TensorType | None]) -> list[CTensor | None]:
    return [None if tensor is None else tensor.view() for tensor in tensors]


def infer(op: Op, inputs: Sequence[TensorType | None], attrs: Mapping[str, Any]) -> list[CTensor]:
    """Checks a call, and describes its outputs."""
    outputs = [CTensor() for _ in op.outputs]
    call = make_call(op, _views(inputs), outputs, attrs)
    check(library().lightop_infer(ctypes.byref(call)))
    return outputs


def output_dtypes(op: Op, inputs: Sequence[TensorType | None], attrs: Mapping[str, Any]) -> list[str | None]:
    """Checks a call. An output that it does not produce gets None."""
    return [DTYPES[output.dtype] if output.dtype else None for output in infer(op, inputs, attrs)]


def tell(op: Op, inputs: Sequence[TensorType | None], attrs: Mapping[str, Any], device: str) -> CVerdict:
    verdict = CVerdict()
    call = make_call(op, _views(inputs), [], attrs)
    check(library().lightop_tell(ctypes.byref(call), device_code(device), ctypes.byref(verdict)))
    return verdict
