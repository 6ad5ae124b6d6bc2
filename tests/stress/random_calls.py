"""Draws calls of any declared op, from its declaration alone. Most are valid, and the core decides which."""

import math
from dataclasses import dataclass

from lightop._core.declaration import DTYPES, FLOATS, Op
from lightop._ops import FORWARD_OPS

FORWARD_OF = {op.name: forward for forward in FORWARD_OPS for op in (forward, forward.gradient) if op}

SMALL = (1, 1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 9)
# Beside the sizes of vectors, tiles and tasks.
LONG = (15, 16, 17, 31, 32, 33, 48, 63, 64, 65, 96, 97, 127, 128, 129, 255, 256, 257, 513, 1025, 2049, 4100)
HUGE = (2**16, 2**24, 2**28 + 1, 2**31 - 1, 2**31, 2**32 + 1, 2**40, 2**48, 2**53, 2**55, 2**56)
WILD_INTEGERS = (*HUGE, -1, 0, 1, 2, 15, 16, 2**62, 2**63 - 1, -(2**31), -(2**32), -(2**63))
WILD_REALS = (math.nan, math.inf, -math.inf, 1e300, 3e38, -3e38, 1e-45, -0.0, -1.0, 1 - 2**-24, 2.0)

# By the end of an attribute's name.
LIKELY = {
    **dict.fromkeys(("stride_h", "stride_w", "dilation_h", "dilation_w"), (1, 1, 1, 1, 2, 2, 3, 7)),
    **dict.fromkeys(("pad_top", "pad_bottom", "pad_left", "pad_right"), (0, 1, 1, 2, 9)),
    **{"p": (0.0, 0.3, 0.3, 1.0), "fixed_seed": WILD_INTEGERS, "eps": (0.0, 1e-5), "act": range(15)},
    **{"channel_axis": (1, -1), "num_groups": (1, 1, 2, 3, 4), "groups": (1, 1, 2, 3, 8, 17), "dim": range(-3, 3)},
    **{"blank": (0, -1, 1), "clamp": (-1.0, 0.1), "lanes": (1, 3, 8, 16, 32), "pack_version": (1,)},
    **{"activation_bits": (8, 16), "bits": (4, 4, 8), "group_size": (0, 32, 64, 128), "scale_dtype": (1, 2, 3)},
}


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
            return self.rng.choice([0, 1, 1, 2, 3])
        for name, choices in LIKELY.items():
            if attr.name == name or attr.name.endswith(f"_{name}"):
                return self.rng.choice(choices)
        return self.extent() if attr.kind == "int" else self.rng.choice([0.0, 0.1, 0.5, 1.0])

    def draw(self):
        """None if the extents that follow from the others cannot be worked out."""
        rng, forward = self.rng, self.forward
        known = {attr.name: self.attr(attr) for attr in (*forward.attrs, *self.op.attrs)}
        known |= {axes.name: self.run_of_axes() if axes.variadic else (self.extent(),) for axes in forward.axes}
        self.relate(known)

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

    def relate(self, known):
        """Meets the checks that chance would rarely meet."""
        rng, kernel = self.rng, self.forward.kernel
        if moved := self.forward.reordering:
            order = rng.sample(range(len(known["all"])), len(known["all"]))
            known["order"] = (sum(axis << 4 * place for place, axis in enumerate(order)) + 2**63) % 2**64 - 2**63
            known |= moved.missing_extents(known)
        elif kernel == "attention" and "kv_heads" in known:
            known["heads"] = (known["kv_heads"][0] * rng.choice([1, 1, 2, 3]),)
        elif kernel == "attention":
            known["width"] = (3 * known["width"][0],)
        elif kernel == "conv":
            self.relate_convolution(known)
        elif kernel in ("moe_gemm", "fused_experts"):
            self.relate_experts(known)

    def relate_convolution(self, known):
        groups, (depth,), (filters,) = known["groups"], known["group_channels"], known["filters"]
        if self.rng.random() < 0.35:
            groups, depth, filters = self.extent(), 1, 1
            known["kernel_h"] = known["kernel_w"] = (self.rng.choice([1, 3, 3, 5, 7]),)
        filters *= groups
        known |= {"groups": groups, "group_channels": (depth,), "filters": (filters,), "out_channels": filters % 2**63}
        known["axis_1" if known["channel_axis"] == 1 else "axis_3"] = (groups * depth,)
        known["channels_last"] &= known["channel_axis"] == 1
        if "panel_lanes" in known:
            lanes = self.rng.choice([*LIKELY["lanes"], max(filters, 1)])
            known |= {"panel_lanes": (lanes,), "panels": (-(-filters // lanes),)}

    def relate_experts(self, known):
        (depth,) = known["depth"]
        if "bits" in known:
            known |= {"in_channels": depth, "own_slots": self.rng.choice([(), known["top_k"]])}
        else:
            known |= {"w1_in_channels": depth, "w2_out_channels": depth, "w1_out_channels": 2 * known["w2_in_channels"]}
        for prefix in ("", "w1_", "w2_"):
            if known.get(f"{prefix}bits") == 8:
                known |= {f"{prefix}group_size": 0, f"{prefix}has_zero_points": False, "activation_bits": 8}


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
        tensor.dtype = rng.choice([*range(-2, 15), 2**31 - 1, -(2**31)])
    elif kind == "absent":
        drawn.inputs[rng.randrange(len(drawn.inputs))] = None
