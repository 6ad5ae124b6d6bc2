"""Writes small random modules: fusable computations and near misses, interleaved with code that may disturb them."""

import random

AXIS = "AXIS"  # the framework's keyword takes its place
HEAD = """
class Scribbler(Module):
    def forward(self, x):
        try:  # so that it is not inlined
            x *= 1.5
        finally:
            pass
        return x + 0

class Through(Module):
    def forward(self, x):
        try:
            return x
        finally:
            pass

class Meddler(Module):
    def forward(self, x):
        try:
            self.changes[0](*self.owner)
            self.changes.append(self.changes.pop(0))
            return x + 0
        finally:
            pass

def flip(layer): layer.switch = not layer.switch
def swap_function(layer): layer.act = lib.tanh if layer.act is F.silu else F.silu
def swap_parts(layer): layer.never, layer.always = layer.always, layer.never
def swap_linears(layer): layer.linear, layer.other = layer.other, layer.linear
def swap_activations(layer): layer.relu, layer.gelu = layer.gelu, layer.relu
def change_power(layer): layer.power = 6 - layer.power
def change_mode(layer): layer.always.training = not layer.always.training
def hook_norm(layer):
    add = getattr(layer.norm, "register_forward_post_hook", None) or layer.norm.register_forward_hook
    add(lambda norm, inputs, y: y * 0.9)

class Random(Module):
    def __init__(self):
        super().__init__()
        self.linear, self.other, self.norm = nn.Linear(4, 4), nn.Linear(4, 4), nn.LayerNorm(4)
        self.batch, self.groups, self.relu, self.gelu = BatchNorm(4), nn.GroupNorm(2, 4), nn.ReLU(), nn.GELU()
        self.never, self.always, self.identity = nn.Dropout(0.0), nn.Dropout(1.0), nn.Identity()
        self.scribbler, self.through = Scribbler(), Through()
        self.weight, self.bias, self.eps, self.flag, self.count = parameter(), parameter(), 0.1, True, 0
        self.meddler, self.switch, self.act, self.power = Meddler(), True, F.silu, 2
        self.steps = nn.Sequential(self.linear, self.gelu, self.meddler, self.always, self.norm, self.gelu)
        self.meddler.owner, self.meddler.changes = [self], CHANGES

    def toggle(self):
        for _ in range(1):
            self.flag = not self.flag

    def scaled(self, x, by=2.0):
        if by is None:
            return x
        return x * by

    def forward(self, x, y, extra=None):
        kept = []
"""


class Writer:
    """Every tensor is [4, 4, 4, 4] or broadcasts to that, so that any axis is a valid one."""

    def __init__(self, seed):
        self.random, self.names, self.count = random.Random(seed), ["x", "y"], 0

    def pick(self, usual, *others):
        return usual if self.random.random() < 0.85 else self.random.choice(others)

    def any(self, *choices):
        return self.random.choice(choices)

    def old(self):
        return self.random.choice(self.names[-4:] if self.random.random() < 0.7 else self.names)

    def new(self):
        self.count += 1
        return f"v{self.count}"

    def commuted(self, operator, a, b):
        return f"({a} {operator} {b})" if self.random.random() < 0.5 else f"({b} {operator} {a})"

    # Each of these yields expressions, and is sent the variable that each is assigned to.

    def handwritten_norm(self, x):
        keep = f"{AXIS}={self.pick(-1, 1, -2)}"
        if self.random.random() < 0.5:
            mean = yield f"{x}.mean({keep}, keepdim=True)"
            x = yield f"{x} {self.pick('-', '+')} {mean}"
        squares = yield self.pick(
            self.any(f"{x}.pow(2)", f"{x} ** self.power", f"{x} * {x}"), f"{x}.pow(4)", f"{x}.abs()"
        )
        variance = yield f"{squares}.mean({self.pick(keep, f'{AXIS}=2')}, keepdim=True)"
        spellings = f"{x} * lib.rsqrt({variance} + self.eps)", f"{x} / lib.sqrt(self.eps + {variance})"
        misses = f"{x} / (lib.sqrt({variance}) + self.eps)", f"{self.old()} * lib.rsqrt({variance} + self.eps)"
        y = yield self.pick(self.any(*spellings), *misses, f"{x} * lib.sqrt({variance} + self.eps)")
        if self.random.random() < 0.7:
            weight = self.pick(self.any("self.weight", "(1 + self.weight)"), "self.weight.reshape([4, 1])", self.old())
            y = yield self.commuted("*", y, weight)
        if self.random.random() < 0.3:
            yield self.commuted(self.pick("+", "-"), y, "self.bias")

    def residual_norm(self, x):
        if self.random.random() < 0.5:
            x = yield f"self.linear({x})"
        if self.random.random() < 0.6:
            x = yield f"self.{self.any('never', 'always', 'identity')}({x})"
        other = self.pick(self.old(), f"self.meddler({self.old()})")
        total = yield self.commuted(self.pick("+", "-", "*"), x, other)
        if self.random.random() < 0.5:
            yield f"self.norm({total})"
        else:
            yield from self.handwritten_norm(total)

    def gated(self, x):
        gate = yield f"self.{self.any('linear', 'through', 'identity')}({x})"
        spellings = f"F.silu({gate})", f"{gate} * F.sigmoid({self.pick(gate, x)})", f"self.gelu({gate})"
        activated = yield self.any(*spellings, f"self.act({gate})", f"self.act(self.meddler({gate}) + self.bias)")
        up = yield f"self.{self.any('other', 'scribbler', 'through', 'meddler')}({x})"
        yield self.commuted(self.pick("*", "+"), activated, up)

    def written_gelu(self, x):
        x = yield self.any(f"self.linear({x})", f"{x} + self.bias")
        cubic = yield f"{self.pick(0.044715, 0.05)} * {x} ** {self.pick(3, 2)}"
        inner = yield f"lib.tanh({self.pick(0.7978845608, 0.8)} * ({x} + {cubic}))"
        yield f"{self.pick(0.5, 0.4)} * {self.pick(x, self.old())} * (1.0 + {inner})"

    def image_norm(self, x):
        y = yield f"self.{self.any('batch', 'groups')}({x} + full)"
        if self.random.random() < 0.5:
            y = yield self.commuted("+", y, self.any(self.old(), f"self.batch({self.old()} + full)"))
        yield self.any(f"self.relu({y})", f"F.silu({y})")

    def disturbance(self):
        a, b, new = self.old(), self.old(), self.new()
        lines = self.any(
            [f"{a} *= 0.5"],
            [f"{a} += {b}.mean()"],
            [f"{new} = {a}", f"{new} += 1"],
            [f"{new} = self.through({a})", f"{new} *= 0.5"],
            [f"{new} = self.scribbler({a})"],
            [f"{new} = self.scaled({a}, {self.any('None', '0.5')})"],
            [f"{new} = {a} + 1", f"{a} = {b}"],
            [f"{a}, {b} = {b}, {a}", f"{new} = {a}"],
            [f"kept.append({a})"],
            [f"kept.append(lambda: {a})"],
            ["self.toggle()", f"{new} = ({a} if self.flag else {b}) + 0"],
            ["self.eps = self.eps * 2"],
            [f"{new} = [{a} * n for n in (1, 2)][-1]"],
            ["if extra is not None:", f"    {a} = {a} + extra"],
            [f"if {a}.mean() > 0:", f"    {b} = {b} * 2"],
            [f"{new} = self.meddler({a})"],
            [f"{new} = self.scaled(self.meddler({a}), 0.5 if self.switch else None)"],
            [f"{new} = self.steps({a})"],
            [f"self.meddler({a})", "if not self.switch:", f"    {a} = {a} + {self.any(*self.names)}"],
        )
        if any(line.startswith(new) for line in lines):
            self.names.append(new)
        return lines

    def computation(self):
        kind = self.any(self.handwritten_norm, self.residual_norm, self.gated, self.written_gelu, self.image_norm)
        steps, lines, name = kind(self.old()), [], None
        while True:
            try:
                expression = steps.send(name)
            except StopIteration:
                return lines
            name = self.pick(self.new(), self.old())
            operands = expression.strip("()").split(" + ")
            if len(operands) == 2 and operands[0] in self.names and self.random.random() < 0.15:
                name = operands[0]
                lines.append(f"{name} += {operands[1]}" if operands[1].isidentifier() else f"{name} = {expression}")
            else:
                lines.append(f"{name} = {expression}")
            self.names += [name] * (name not in self.names)
            if self.random.random() < 0.12:
                lines += self.disturbance()

    def block(self):
        names, opening = list(self.names), self.pick(None, "for _ in range(2):", "if y.mean() < 9:", "if self.count:")
        lines = self.computation()
        if opening is None:
            return lines
        last, self.names = self.names[-1], names
        lines.append(f"{self.old()} = {last}")
        if opening.startswith("for") and self.random.random() < 0.5:
            leaving = (
                f"if {self.any('self.switch', 'not self.switch', 'y.mean() < 9')}: {self.any('break', 'continue')}"
            )
            lines += [f"if y.mean() < 9: {(name := self.old())} = {last} * 2", leaving, f"{name} = {last}"]
        return [opening, *(f"    {line}" for line in lines)]

    def source(self):
        lines = ["full = lib.zeros_like(x)", "x, y = x * 1, y * 1"]
        for _ in range(self.random.randint(1, 3)):
            lines += self.block()
        results = [self.names[-1], *(name for name in self.names if self.random.random() < 0.12)]
        lines.append(f"return [{', '.join(results)}, *[each() if callable(each) else each for each in kept]]")
        changes = "flip", "swap_function", "swap_parts", "swap_linears", "swap_activations", "change_power"
        changes = self.random.sample([*changes, "change_mode", "hook_norm", "flip", "id"], self.random.randint(1, 4))
        head = HEAD.replace("CHANGES", f"[{', '.join(changes)}]")
        return head + "".join(f"        {line}\n" for line in lines)


def module_source(seed, framework):
    """It needs the names lib, nn, F, Module, BatchNorm and parameter."""
    return Writer(seed).source().replace(AXIS, "axis" if framework == "paddle" else "dim")
