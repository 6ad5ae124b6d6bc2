"""A drawn call in C memory. Each struct, array and tensor is a block of its exact size, for a sanitizer to guard."""

import ctypes
import math
from ctypes import POINTER, addressof, byref, c_int64, c_size_t, c_void_p, cast, sizeof

import numpy as np

from lightop._core import abi
from lightop._core.abi import CAttr, CCall, CTensor, CVerdict
from lightop._core.declaration import DTYPES, FLOAT8S, FLOATS
from tests.drivers.c_driver import encode
from tests.ops import spec_of
from tests.stress.random_calls import FORWARD_OF, HUGE, WILD_INTEGERS, WILD_REALS

_libc = ctypes.CDLL(None)
_libc.malloc.restype, _libc.malloc.argtypes, _libc.free.argtypes = c_void_p, [c_size_t], [c_void_p]


def element_bytes(dtype):
    return {"bfloat16": 2, **dict.fromkeys(FLOAT8S, 1)}.get(DTYPES[dtype]) or np.dtype(DTYPES[dtype]).itemsize


def shape_of(view):
    return view.shape[: view.rank]


def random_strides(rng, shape):
    """Dense half the time, else permuted, with gaps, reversed or broadcast. An unused one may be anything."""
    axes, strides, step = list(range(len(shape))), [0] * len(shape), 1
    is_plain = rng.random() < 0.5
    if not is_plain and rng.random() < 0.5:
        rng.shuffle(axes)
    for axis in reversed(axes):
        kind = "dense" if is_plain else rng.choice(["dense"] * 4 + ["gap", "reversed", "broadcast", "wild"])
        step += (kind == "gap") * rng.randint(1, 3)
        strides[axis] = {"reversed": -step, "broadcast": 0}.get(kind, step)
        if kind == "wild" and (shape[axis] <= 1 or 0 in shape or max(shape) >= HUGE[0]):
            strides[axis] = rng.choice(WILD_INTEGERS)
        step = min(step * max(shape[axis], 1), 2**62) if kind != "broadcast" else step
    return strides


def random_bytes(rng, dtype, count):
    """Integers are mostly small enough to be lengths, labels and ids."""
    values, name, is_wild = np.random.default_rng(rng.getrandbits(32)), DTYPES[dtype], rng.random() < 0.15
    if name in FLOATS:
        normal = values.standard_normal(count)
        if is_wild:
            normal = np.where(values.random(count) < 0.2, values.choice(WILD_REALS, count), normal)
        with np.errstate(over="ignore"):
            return encode(normal, name).tobytes()
    if name == "bool":
        return (values.random(count) < 0.3).tobytes()
    if name in ("int32", "int64"):
        small = values.integers(rng.choice([-1, 0, 0, 1, 1]), rng.choice([2, 3, 4, 10, 70]), count)
        wild = np.where(values.random(count) < 0.3 * is_wild, values.choice(WILD_INTEGERS, count), small)
        return wild.astype(name).tobytes()
    return values.bytes(count * element_bytes(dtype))


class HeapCall:
    def __init__(self, rng, drawn, context):
        self.rng, self.op, self.blocks, self.contents = rng, drawn.op, [], {}
        self.drawn = drawn
        self.inputs = [each and self.view_of(each) for each in drawn.inputs]
        self.outputs = [self.place(CTensor()) for _ in drawn.op.outputs]
        reals = {attr.name for attr in drawn.op.attrs if attr.kind == "float"}
        self.attrs = [
            self.place(CAttr(name=name.encode(), **{"real" if name in reals else "integer": value}))
            for name, value in drawn.attrs.items()
        ]
        self.context, self.call = self.place(context), self.place(CCall(op=drawn.op.name.encode()))
        for name, kind in (("inputs", CTensor), ("outputs", CTensor), ("attrs", CAttr)):
            items = getattr(self, name)
            pointers = self.place((c_void_p * len(items))(*(each and addressof(each) for each in items)))
            setattr(self.call, name, cast(addressof(pointers), POINTER(POINTER(kind))))
            setattr(self.call, f"num_{name}", len(items))

    def free(self):
        for address in self.blocks:
            _libc.free(address)

    def allocate(self, size, contents=None):
        self.blocks.append(_libc.malloc(size))
        if contents is not None:
            ctypes.memmove(self.blocks[-1], contents, size)
        return self.blocks[-1]

    def place(self, value):
        placed = type(value).from_address(self.allocate(sizeof(value), addressof(value)))
        placed.owner = value  # of the strings that it points to
        return placed

    def view_of(self, described):
        view = self.place(CTensor(dtype=described.dtype, rank=len(described.shape)))
        view.shape[:] = view.strides[:] = [2**63 - 1] * abi.MAX_RANK  # nothing past the rank may count
        view.shape[: view.rank], view.strides[: view.rank] = described.shape, random_strides(self.rng, described.shape)
        return view

    def tell(self, device):
        verdict = self.place(CVerdict())
        assert abi.library().lightop_tell(byref(self.call), device, byref(verdict)) == 0
        return verdict

    def infer(self):
        return abi.library().lightop_infer(byref(self.call))

    def size_workspace(self):
        needed = c_size_t()
        status = abi.library().lightop_workspace_size(byref(self.call), byref(self.context), byref(needed))
        self.context.workspace_size = needed.value
        return status

    def run(self):
        return abi.library().lightop_run(byref(self.call), byref(self.context))

    def error(self):
        return abi.library().lightop_last_error().decode(errors="replace")

    def present(self):
        return [view for view in self.inputs + self.outputs if view and view.dtype]

    def is_small(self, elements=2**15):
        most = max(math.prod(shape_of(view)) for view in self.present())
        return most <= elements and self.context.workspace_size <= 2**24

    def shard(self):
        """Says that the result is part of a larger one, though perhaps not of one that can be."""
        rng, shape = (
            self.rng,
            shape_of((self.present() if self.rng.random() < 0.5 else self.outputs or self.present())[0]),
        )
        offsets = [rng.choice([0, 0, 1, 5, 8, rng.choice(WILD_INTEGERS)]) for _ in shape]
        whole = [extent + offset + rng.choice([0, 0, 3]) for extent, offset in zip(shape, offsets, strict=True)]
        self.context.shard_rank = len(shape)
        self.context.global_shape, self.context.shard_offset = (
            cast(addressof(self.place((c_int64 * len(shape))(*values))), POINTER(c_int64))
            for values in (whole, offsets)
        )

    def valid_vectors(self):
        """By the address of its descriptor, the values of each input that a kernel would refuse if they were random."""
        views = {tensor.name: view for tensor, view in zip(self.op.inputs, self.inputs, strict=True) if view}
        known = self.drawn.attrs | {name: shape_of(view) for name, view in views.items()}
        vectors = spec_of(FORWARD_OF[self.op.name]).valid_vectors(self.rng, self.op, known)
        return {addressof(views[name]): vector for name, vector in vectors.items()}

    def give_memory(self):
        """Ends each block where its tensor ends. Some begin an element late, so that vectors are misaligned."""
        outputs, vectors = set(map(addressof, self.outputs)), self.valid_vectors()
        for view in self.present():
            if 0 in shape_of(view):
                continue
            reaches = [(extent - 1) * stride for extent, stride in zip(shape_of(view), view.strides, strict=False)]
            before = -sum(min(reach, 0) for reach in reaches) + (self.rng.random() < 0.2)
            count, size = before + 1 + sum(max(reach, 0) for reach in reaches), element_bytes(view.dtype)
            block = self.allocate(count * size)
            view.data = block + before * size
            if addressof(view) in outputs:
                self.contents[addressof(view)] = view.data, math.prod(shape_of(view)) * size, None
            else:
                values = random_bytes(self.rng, view.dtype, count)
                if vector := vectors.get(addressof(view)):
                    stored = np.frombuffer(values, DTYPES[view.dtype]).copy()
                    stored[[before + index * view.strides[0] for index in range(len(vector))]] = vector
                    values = stored.tobytes()
                self.contents[addressof(view)] = block, count * size, values
        shift = self.rng.choice([0, 1, 15])
        self.context.workspace = self.allocate(shift + self.context.workspace_size) + shift

    def fill(self, poison):
        """Gives the inputs their values, and the outputs and the workspace a byte."""
        ctypes.memset(self.context.workspace, poison, self.context.workspace_size)
        for address, size, values in self.contents.values():
            ctypes.memmove(address, values or bytes([poison]) * size, size)

    def memory(self):
        """The bytes of each tensor that has any, by name."""
        named = zip((*self.op.inputs, *self.op.outputs), self.inputs + self.outputs, strict=True)
        return {
            tensor.name: ctypes.string_at(*self.contents[addressof(view)][:2])
            for tensor, view in named
            if view and addressof(view) in self.contents
        }

    def malform(self):
        """Breaks a rule of lightop.h, so that the call must be refused. Returns which."""
        rng, call, context = self.rng, self.call, self.context
        view = rng.choice(self.present())
        results = [each for each in self.outputs if each.dtype]
        slots = [(call.inputs, self.inputs), (call.outputs, self.outputs), (call.attrs, self.attrs)]
        changes = [
            (call, "op", rng.choice([None, b"", b"\xff" * 2000, call.op + b"_"])),
            (call, "inputs", None),
            *[(call, "outputs", None)] * bool(self.outputs),  # an empty array may be NULL
            (call, "num_inputs", rng.choice([call.num_inputs + 1, 2**64 - 1])),
            (call, "num_outputs", rng.choice([call.num_outputs + 1, 2**64 - 1])),
            (context, "device", rng.choice([-1, 2, 2**31 - 1])),
            (context, "cpu_isa", rng.choice([-1, 4, 2**31 - 1, -(2**31)])),
            (view, "rank", rng.choice([-1, -2, 17, 2**31 - 1, -(2**31)])),
            (view, "dtype", rng.choice([-1, -2, 13, len(DTYPES), 2**31 - 1])),
            *((each, "struct_size", rng.choice([0, sizeof(each) - 1])) for each in (call, context, view)),
            *((each, "name", rng.choice([None, b"", b"?"])) for each in self.attrs[:1]),
            *((array, index, None) for array, items in slots[2:] for index in range(len(items))[-1:]),
            *((each.shape, 0, each.shape[0] + 1) for each in results[:1] if each.rank),
            *(
                (each.strides, 0, each.strides[0] + 1)
                for each in results[:1]
                if each.rank and each.data and each.shape[0] > 1
            ),
        ]
        array, items = rng.choice([slot for slot in slots if slot[1]])
        stub = self.allocate(sizeof(c_size_t), bytes(c_size_t(sizeof(c_size_t))))  # a struct that ends at its size
        changes.append((array, rng.randrange(len(items)), cast(stub, array._type_)))
        if view.data:
            changes += [(view, "data", None), *[(view, "data", view.data + 1)] * (element_bytes(view.dtype) > 1)]
        if context.workspace_size:
            short = rng.choice([0, context.workspace_size - 1, context.workspace_size // 2])
            changes += [(context, "workspace", None), *[(context, "workspace_size", short)] * 2]
        target, field, value = rng.choice(changes)
        target.__setitem__(field, value) if isinstance(field, int) else setattr(target, field, value)
        return f"{type(target).__name__}.{field} = {value!r:.40}"
