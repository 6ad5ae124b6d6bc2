"""The C ABI refuses a malformed call with a message, and writes nothing."""

import ctypes
from ctypes import byref

import numpy as np
import pytest

import lightop
from lightop._core import abi
from lightop._ops import OPS
from tests.drivers.c_driver import CContext


class Layernorm:
    """A valid call, for a test to spoil."""

    def __init__(self):
        self.memory = {"x": np.ones((2, 8), np.float32), "y": np.full((2, 8), 7, np.float32)}
        self.x, self.y = (abi.TensorType((2, 8), "float32").view() for _ in range(2))
        for view, array in zip((self.x, self.y), self.memory.values(), strict=True):
            view.data, view.strides[:2] = array.ctypes.data, (8, 1)
        self.call = abi.make_call(OPS["layernorm"], [self.x], [self.y], {"eps": 1.0})
        self.attr = self.call.attrs[0].contents
        self.workspace = np.zeros(4096, np.uint8)
        self.context = CContext(workspace=self.workspace.ctypes.data, workspace_size=self.workspace.size)

    def run(self):
        abi.check(abi.library().lightop_run(byref(self.call), byref(self.context)))


def test_the_unspoilt_call_runs():
    call = Layernorm()
    call.run()
    assert not call.memory["y"].any()


def extents(*values):
    return (ctypes.c_int64 * abi.MAX_RANK)(*values)


@pytest.mark.parametrize(
    ("part", "field", "value", "error", "message"),
    [
        ("call", "struct_size", 8, ValueError, "lightop_call.struct_size must be at least"),
        ("call", "op", None, ValueError, "names no op"),
        ("call", "op", b"layer_norm", ValueError, "lightop.layer_norm: no such op"),
        ("call", "op", b"ln_dropout", ValueError, "needs the attribute 'p'"),
        ("call", "inputs", None, ValueError, "NULL array"),
        ("call", "num_inputs", 0, TypeError, "x must be a tensor"),
        ("call", "num_inputs", 4, ValueError, "takes at most 3 inputs"),
        ("call", "num_outputs", 0, TypeError, "output y must be float32, got none"),
        ("attr", "name", b"epsilon", ValueError, "has no attribute 'epsilon'"),
        ("attr", "struct_size", 0, ValueError, "lightop_attr.struct_size"),
        ("x", "struct_size", 16, ValueError, "x.struct_size"),
        ("x", "rank", 17, ValueError, "x must have at most 16 axes, got 17"),
        ("x", "dtype", 99, TypeError, "got an unsupported dtype"),
        ("x", "shape", extents(-1, 8), ValueError, "must be known to run"),
        ("x", "shape", extents(-2, 8), ValueError, "impossible shape"),
        ("x", "shape", extents(2**40, 2**40), ValueError, "impossible shape"),
        ("x", "data", None, ValueError, "x has elements but no data"),
        ("x", "data", 4098, ValueError, "x must be aligned to its 4-byte elements"),
        ("y", "shape", extents(1, 8), ValueError, r"output y must have shape \[2, 8\], got \[1, 8\]"),
        ("y", "strides", extents(1, 2), ValueError, "output y must be dense"),
        ("y", "dtype", 2, TypeError, "output y must be float32, got float16"),
        ("context", "workspace_size", 8, ValueError, r"workspace must have \d+ bytes, got 8"),
        ("context", "workspace", None, ValueError, r"workspace must have \d+ bytes, got 0"),
        ("context", "device", 7, RuntimeError, "CPU and CUDA devices only"),
        ("context", "cpu_isa", 9, ValueError, "no instruction set"),
        ("context", "shard_rank", 2, ValueError, "a shard needs a global shape"),
    ],
)
def test_refusals(part, field, value, error, message):
    call = Layernorm()
    setattr(getattr(call, part), field, value)
    with pytest.raises(error, match=message):
        call.run()
    assert (call.memory["y"] == 7).all()


def test_null_pointers_are_refused():
    core, call = abi.library(), Layernorm().call
    assert core.lightop_run(None, None) == core.lightop_infer(None) == 1
    assert core.lightop_workspace_size(byref(call), None, None) == core.lightop_tell(byref(call), 0, None) == 1


def test_unknown_extents_propagate_and_their_checks_wait():
    def infer(x, residual):
        outputs = [abi.CTensor() for _ in range(3)]
        inputs = [abi.TensorType(x, "float16").view(), abi.TensorType(residual, "float32").view()]
        call = abi.make_call(OPS["ln_add_dropout"], inputs, outputs, {"p": 0.1, "for_backward": True})
        abi.check(abi.library().lightop_infer(byref(call)))
        return [output.shape[: output.rank] for output in outputs]

    assert infer((None, 3, None), (None, None, 8)) == [[-1, 3, 8], [-1, 3, 8], [-1, 3, 2]]
    with pytest.raises(ValueError, match=r"residual must have shape \[\?, 3, width\], got \[2, 4, 8\]"):
        infer((None, 3, None), (2, 4, 8))


def test_the_core_and_the_package_are_one_version():
    assert abi.library().lightop_version().decode() == lightop.__version__


def test_a_cuda_call_says_how_to_mend_what_it_lacks():
    core, call = abi.library(), Layernorm()
    call.context.device, call.context.device_index = 1, 63
    message = (
        "driver|selecting the device" if core.lightop_cuda_archs() else "no CUDA kernels.*LIGHTOP_CUDA_ARCHS=90 pip"
    )
    with pytest.raises(RuntimeError, match=message):
        call.run()
