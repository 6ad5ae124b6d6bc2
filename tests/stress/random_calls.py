"""Draws calls of any op, from its declaration and its spec's hints. Most are valid, and the core decides which."""

import math
from dataclasses import dataclass

from lightop._core.declaration import DTYPES, FLOATS, Op
from lightop._ops import FORWARD_OPS
from tests.ops import spec_of

FORWARD_OF = {op.name: forward for forward in FORWARD_OPS for op in (forward, forward.gradient) if op}

SMALL = (1, 1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 9)
# Beside the sizes of vectors, tiles and tasks.
LONG = (15, 16, 17, 31, 32, 33, 48, 63, 64, 65, 96, 97, 127, 128, 129, 255, 256, 257, 513, 1025, 2049, 4100)
HUGE = (2**16, 2**24, 2**28 + 1, 2**31 - 1, 2**31, 2**32 + 1, 2**40, 2**48, 2**53, 2**55, 2**56)
WILD_INTEGERS = (*HUGE, -1, 0, 1, 2, 15, 16, 2**62, 2**63 - 1, -(2**31), -(2**32), -(2**63))
WILD_REALS = (math.nan, math.inf, -math.inf, 1e300, 3e38, -3e38, 1e-45, -0.0, -1.0, 1 - 2**-24, 2.0)

# Of the attributes that families share. Each spec has its own.
LIKELY = {"p": (0.0, 0.3, 0.3, 1.0), "fixed_seed": WILD_INTEGERS, "eps": (0.0, 1e-5)}


@dataclass
class Described:
    dtype: int
    shape: list[int]


@dataclass
class Drawn:
    op: Op
    inputs: list[Described | None]
    attrs: dict


class Drawer:
    def __init__(self, rng, op, huge=False):
        self.rng, self.op, self.forward = rng, op, FORWARD_OF[op.name]
        self.spec = spec_of(self.forward)
        self.long_share, self.huge_share = rng.choice([0, 0.2, 0.4]), 0.35 * huge
        self.empty_share = rng.choice([0, 0.25]) if huge else 0.02

    def extent(self):
        for share, choices in ((self.empty_share, [0]), (self.huge_share, HUGE), (self.long_share, LONG)):
            if self.rng.random() < share:
                return self.rng.choice(choices)
        return self.rng.choice(SMALL)

    def run_of_axes(self):
        if self.rng.random() < 0.04:
            return tuple(self.rng.choice([1, 1, 2]) for _ in range(self.rng.randint(5, 16)))
        return tuple(self.extent() for _ in range(self.rng.randint(0, 4)))

    def attr(self, attr):
        if attr.kind == "bool":
            return self.rng.random() < 0.5
        if attr.kind == "dtype":
            return self.rng.choice([0, *map(DTYPES.index, (attr.dtypes[0], *attr.dtypes))])
        if attr.choices:
            return self.rng.choice(list(attr.choices)).value
        for name, choices in (self.spec.likely_attributes | LIKELY).items():
            if attr.name == name or attr.name.endswith(f"_{name}"):
                return self.rng.choice(choices)
        return self.extent() if attr.kind == "int" else self.rng.choice([0.0, 0.1, 0.5, 1.0])

    def draw(self):
        """None if the extents that follow from the others cannot be worked out."""
        rng, forward = self.rng, self.forward
        known = {attr.name: self.attr(attr) for attr in (*forward.attrs, *self.op.attrs)}
        known |= {axes.name: self.run_of_axes() if axes.variadic else (self.extent(),) for axes in forward.axes}
        self.spec.meet_checks(self, known)

        def extents(axes):
            if isinstance(axes, int):
                return (axes,)
            return (axes.derived.value(known),) if axes.derived else known[axes.name]

        def shape_of(tensor):
            shape = [extent for axes in tensor.broadcasts_to or tensor.shape for extent in extents(axes)]
            if tensor.broadcasts_to:
                shape = [rng.choice([extent, extent, 1]) for extent in shape[rng.choice([0, 0, 1, 2, 9]) :]]
            return shape

        common, inputs = rng.choice(FLOATS), {}
        try:
            known[forward.inputs[0].name] = shape_of(forward.inputs[0])
            for tensor in self.op.inputs:
                dtype = common if common in tensor.dtypes and rng.random() < 0.85 else rng.choice(tensor.dtypes)
                is_absent = tensor.optional and rng.random() < 0.35
                inputs[tensor.name] = None if is_absent else Described(DTYPES.index(dtype), shape_of(tensor))
        except (IndexError, ZeroDivisionError):
            return None
        if any(
            abs(extent) >= 2**63 or len(each.shape) > 16 for each in inputs.values() if each for extent in each.shape
        ):
            return None
        return Drawn(self.op, list(inputs.values()), {attr.name: known[attr.name] for attr in self.op.attrs})


def spoil(rng, drawn):
    """Changes one thing that the call says. It may well stay valid."""
    tensors = [tensor for tensor in drawn.inputs if tensor]
    kind = rng.choice(["extent", "rank", "dtype", "absent"] * bool(tensors) + ["attr"] * 3 * bool(drawn.attrs) or [""])
    tensor = rng.choice(tensors) if tensors else None
    if kind == "attr":
        attr = rng.choice(drawn.op.attrs)
        drawn.attrs[attr.name] = rng.choice(WILD_REALS if attr.kind == "float" else WILD_INTEGERS)
    elif kind == "extent" and tensor.shape:
        axis = rng.randrange(len(tensor.shape))
        near = min(abs(tensor.shape[axis]), 2**62) + rng.choice([-1, 1])
        tensor.shape[axis] = rng.choice([near, near, 0, 1, -1, rng.choice(WILD_INTEGERS)])
    elif kind == "rank":
        tensor.shape = rng.choice([tensor.shape[1:], tensor.shape[:-1], [1, *tensor.shape][:16], [], [1] * 16])
    elif kind == "dtype":
        tensor.dtype = rng.choice([*range(-2, len(DTYPES) + 1), 2**31 - 1, -(2**31)])
    elif kind == "absent":
        drawn.inputs[rng.randrange(len(drawn.inputs))] = None
