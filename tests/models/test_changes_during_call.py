"""A hook or a callback may change a layer in the middle of its call. The rest of that call follows the change."""

import contextlib
import gc
import sys
import weakref

import numpy as np
import pytest

from tests.models import blocks
from tests.models.blocks import assert_close, counted_ops, is_paddle, random_tensor

pytestmark = pytest.mark.cpu


def unit(x):
    return x * ((x * x).sum(-1, keepdim=True) + 0.1).rsqrt()


def careful(layer, x):
    x = layer.first(x)
    if layer.flag:
        return layer.act(x + layer.linear.bias)
    try:
        return x.no_such_attribute
    except AttributeError as error:
        x = x * (2 + len(error.args))
    return x + 1


def forwards(library):
    """In each, `first` is the part that makes the change."""
    nn, closed = blocks.layers_of(library), library.nn.functional.gelu

    def branch(self, x):
        x = self.first(x)
        if self.flag:
            x = x * 2
        return self.act(x + self.linear.bias)

    def one_expression(self, x):
        """The first `act` is looked up before the change, and the second after it."""
        return self.act(self.first(x) + self.linear.bias) + self.act(unit(x) + self.linear.bias) * (
            1 if self.flag else 3
        )

    def read_before(self, x):
        flag, act = self.flag, self.act
        x = self.first(x)
        return self.norm(act(x + self.linear.bias) + (x if flag else -x))

    def waiting_step(self, x):
        return self.norm(self.act(self.linear(x)) * self.first(x) + x)

    def waiting_parameter(self, x):
        return self.norm(self.linear(x) + self.first(x))

    def skipped_value(self, x):
        shifted = x + self.linear.bias
        y = self.first(self.act(shifted))
        return self.norm(y) if self.flag else y + shifted

    def helper(self, x):
        return 2 * careful(self, x) + self.norm(x + x * x)

    def sequence(self, x):
        for index, layer in enumerate(self.steps):
            x = layer(x) if index < 3 else self.norm(layer(x) + x)
        return x

    def loop(self, x):
        for index in range(3):
            y = self.act(self.linear(x))
            if index == 1:
                x = self.first(y)
                if not self.flag:
                    continue
            x = self.norm(x + y)
        return x

    def closure(self, x):
        return closed(self.first(x) + self.linear.bias) + closed(x + self.linear.bias)

    def rebind(function):
        nonlocal closed
        closed = function

    members = {"rebind": staticmethod(rebind)}
    functions = branch, one_expression, read_before, waiting_step, waiting_parameter, skipped_value, helper
    functions += sequence, loop, closure
    return {each.__name__: type("Layer", (nn.Module,), {"forward": each, **members}) for each in functions}


def hook(layer, function):
    add = getattr(layer, "register_forward_post_hook", None) or layer.register_forward_hook
    add(lambda _, __, y: function(y))


def shift_bias(library, layer):
    bias = layer.linear.bias
    ramp = blocks.tensor(library, np.arange(8, dtype=np.float32))
    bias.set_value(ramp) if is_paddle(library) else bias.data.copy_(ramp)


def replace_parts(library, layer):
    layer.norm = layer.steps[3] = library.nn.Tanh()


CHANGES = {
    "flag": lambda library, layer: setattr(layer, "flag", False),
    "function": lambda library, layer: setattr(layer, "act", library.tanh),
    "global": lambda library, layer: setattr(sys.modules[__name__], "unit", library.tanh),
    "closure": lambda library, layer: layer.rebind(library.tanh),
    "hooks": lambda library, layer: [hook(each, library.tanh) for each in (layer.norm, layer.linear, layer.steps[3])],
    "parts": replace_parts,
    "parameter": shift_bias,
}
NAMES = ["branch", "one_expression", "read_before", "waiting_step", "waiting_parameter", "skipped_value", "helper"]
NAMES += ["sequence", "loop", "closure"]


def twins(host, name, monkeypatch):
    library, cls = host.library, forwards(host.library)[name]
    nn = blocks.layers_of(library)
    if host.framework != "torch":
        blocks.fuse_at_any_size(host.api, monkeypatch)

    class First(nn.Module):
        def forward(self, x):
            for callback in self.callbacks:
                callback(x)
            return x.tanh()

    def make():
        first, act = blocks.block(First, callbacks=[]), nn.functional.gelu
        steps = (nn.LayerList if is_paddle(library) else nn.ModuleList)([first, nn.Linear(8, 8), nn.GELU(), nn.GELU()])
        parts = {"first": first, "linear": nn.Linear(8, 8), "norm": nn.LayerNorm(8), "steps": steps}
        return blocks.block(cls, **parts, act=act, flag=True)

    return blocks.twins(host.api, library, make)


@contextlib.contextmanager
def changed_once(library, layer, change, by_hook=True):
    """By the next call of its first part."""
    waiting = [CHANGES[change]]

    def run(y):
        if waiting:
            waiting.pop()(library, layer)
        return y

    hook(layer.first, run) if by_hook else layer.first.callbacks.append(run)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(globals(), "unit", unit)
        yield
    layer.rebind(library.nn.functional.gelu)
    assert not waiting


@pytest.mark.parametrize("by_hook", [True, False], ids=["hook", "callback"])
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", NAMES)
def test_that_call_and_the_next(eager_framework, monkeypatch, name, change, by_hook):
    library, results = eager_framework.library, []
    x = random_tensor(library, (4, 8))
    for layer in twins(eager_framework, name, monkeypatch):
        with changed_once(library, layer, change, by_hook):
            results.append([layer(x).detach() for _ in range(2)])
    for want, got in zip(*results, strict=True):
        assert_close(got, want)


@pytest.mark.parametrize("name", NAMES)
def test_a_hook_that_changes_nothing_leaves_the_layer_fused(eager_framework, monkeypatch, name):
    stock, model = twins(eager_framework, name, monkeypatch)
    hook(model.first, lambda y: y)
    x = random_tensor(eager_framework.library, (4, 8))
    with counted_ops(eager_framework.api) as counts:
        assert_close(model(x).detach(), stock(x).detach())
    assert counts.keys() - {"layernorm", "gelu"}


@pytest.mark.parametrize("name", ["branch", "waiting_step", "skipped_value", "helper", "sequence", "loop"])
@pytest.mark.parametrize("change", ["flag", "hooks"])
def test_gradients(eager_framework, monkeypatch, name, change):
    library, gradients = eager_framework.library, []
    for layer in twins(eager_framework, name, monkeypatch):
        with changed_once(library, layer, change):
            (layer(random_tensor(library, (4, 8))) * random_tensor(library, (4, 8), 2)).sum().backward()
        gradients.append({name: each.grad for name, each in layer.named_parameters() if each.grad is not None})
    assert gradients[0].keys() == gradients[1].keys()
    for name, want in gradients[0].items():
        assert_close(gradients[1][name], want)


@pytest.mark.parametrize("name", ["branch", "one_expression", "skipped_value", "loop"])
@pytest.mark.parametrize("change", ["flag", "function"])
def test_in_a_graph(paddle_or_oneflow, monkeypatch, name, change):
    host, results = paddle_or_oneflow, []
    for layer in twins(host, name, monkeypatch):
        with changed_once(host.library, layer, change, by_hook=False):
            results.append(blocks.runner(host.library, layer, host.traced)(random_tensor(host.library, (4, 8))))
    assert_close(results[1].detach(), results[0].detach())


@pytest.mark.parametrize("name", ["branch", "one_expression", "skipped_value", "loop"])
@pytest.mark.parametrize("change", ["flag", "function"])
def test_under_torch_compile(pytorch, monkeypatch, name, change):
    torch, results = pytorch.library, []
    torch.compiler.reset()
    for layer in twins(pytorch, name, monkeypatch):
        hook(layer.first, lambda y, layer=layer: CHANGES[change](torch, layer) or y)
        run = torch.compile(layer, backend="eager", fullgraph=True) if results else layer
        results.append(run(random_tensor(torch, (4, 8))).detach())
    assert_close(results[1], results[0])


def test_a_property_that_sets_a_flag(eager_framework, monkeypatch):
    library = eager_framework.library
    nn = blocks.layers_of(library)

    class Lazy(nn.Module):
        @property
        def scale(self):
            self.is_ready = True
            return 2.0

        def forward(self, x):
            x = x * self.scale
            return self.norm(x + (x * x if self.is_ready else x))

    stock, model = blocks.twins(
        eager_framework.api, library, lambda: blocks.block(Lazy, norm=nn.LayerNorm(8), is_ready=False)
    )
    x = random_tensor(library, (4, 8))
    assert_close(model(x).detach(), stock(x).detach())


def test_a_variable_that_only_a_break_leads_to(eager_framework):
    library = eager_framework.library
    nn = blocks.layers_of(library)

    class Leaving(nn.Module):
        def forward(self, x):
            y = x
            for index in range(2):
                if index == 0:
                    y = self.norm(x + x * x)
                if index == 0:
                    break
                y = x * 3
            return y

    stock, model = blocks.twins(eager_framework.api, library, lambda: blocks.block(Leaving, norm=nn.LayerNorm(8)))
    x = random_tensor(library, (4, 8))
    assert_close(model(x).detach(), stock(x).detach())


def test_a_part_that_returns_its_own_buffer_each_time(eager_framework, monkeypatch):
    library = eager_framework.library
    nn = blocks.layers_of(library)
    if eager_framework.framework != "torch":
        blocks.fuse_at_any_size(eager_framework.api, monkeypatch)

    class Reusing(nn.Module):
        def forward(self, x):
            try:  # so that it stays a call
                return self.kept[0].add_(x)
            finally:
                pass

    class Gated(nn.Module):
        def forward(self, x):
            return library.nn.functional.silu(self.part(x)) * self.part(x * 2)

    stock, model = blocks.twins(
        eager_framework.api,
        library,
        lambda: blocks.block(Gated, part=blocks.block(Reusing, kept=[random_tensor(library, (4, 8))])),
    )
    x = random_tensor(library, (4, 8), 2)
    with counted_ops(eager_framework.api) as counts:
        assert_close(model(x), stock(x))
    assert counts == {"swiglu": 1}


@pytest.mark.parametrize("name", NAMES)
def test_reading_a_layer_does_not_keep_it(eager_framework, monkeypatch, name):
    model = twins(eager_framework, name, monkeypatch)[1]
    kept = [weakref.ref(each) for each in (model, model.first, model.linear, model.steps)]
    del model
    gc.collect()
    assert not any(each() is not None for each in kept)
