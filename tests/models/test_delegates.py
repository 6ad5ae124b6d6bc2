"""The code of an object that a layer hands itself to is fused as the layer's own, and changes to it take effect."""

import itertools

import pytest

from tests.models import blocks
from tests.models.blocks import assert_close, counted_ops, random_tensor

pytestmark = pytest.mark.cpu
ROWS = itertools.count(3, 2)


def unit(x):
    return x * ((x * x).sum(-1, keepdim=True) + 0.1).rsqrt()


class Processor:
    factor = 2.0

    def __call__(self, layer, x, shift=0.0, **ignored):
        from .test_delegates import unit

        y = x * 0
        y[1:] = unit(layer.project(x[1:]) + shift)
        return y * self.factor


class Plain:
    def __call__(self, layer, x, **ignored):
        return layer.project(x)


class Swapping(Processor):
    def __call__(self, layer, x, **ignored):
        layer.processor = Plain()
        return unit(x)


class Endless:
    def __call__(self, layer, x, depth=0):
        if depth == 2:
            return x
        return layer.processor(layer, unit(x) + 1, depth + 1)


@pytest.fixture
def twins(eager_framework, monkeypatch):
    library, api = eager_framework.library, eager_framework.api
    if eager_framework.framework != "torch":
        blocks.fuse_at_any_size(api, monkeypatch)

    class Delegating(blocks.layers_of(library).Module):
        def forward(self, x, **options):
            x = self.processor(self, x, **options)
            return self.processor(self, x[1:], **options)

    class Nesting(blocks.layers_of(library).Module):
        def forward(self, x):
            return self.processor(self, self.processor(self, x))

    def make(processor, nests=False):
        cls = Nesting if nests else Delegating
        return blocks.twins(
            api, library, lambda: blocks.block(cls, project=library.nn.Linear(8, 8), processor=processor())
        )

    return make


def assert_alike(driver, stock, model, norms, **options):
    """Each call has a shape of its own, since one that is replayed is not counted."""
    x = random_tensor(driver.library, (next(ROWS), 8))
    with counted_ops(driver.api) as counts:
        got = model(x, **options)
    assert_close(got.detach(), stock(x, **options).detach())
    assert norms is None or counts["l2_normalize"] == norms


@pytest.mark.parametrize("options", [{}, {"shift": 2.0, "other": 1}], ids=str)
def test_it_is_fused(eager_framework, twins, options):
    assert_alike(eager_framework, *twins(Processor), 2, **options)


def test_changes_take_effect(eager_framework, twins, monkeypatch):
    stock, model = twins(Processor)
    stock.processor.factor = model.processor.factor = 3.0
    assert_alike(eager_framework, stock, model, 2)
    stock.processor, model.processor = Plain(), Plain()
    assert_alike(eager_framework, stock, model, 0)
    stock.processor, model.processor = Processor(), Processor()
    with monkeypatch.context() as patches:
        patches.setitem(globals(), "unit", abs)
        assert_alike(eager_framework, stock, model, 0)
    monkeypatch.setattr(Processor, "__call__", lambda self, layer, x: x + 1)
    assert_alike(eager_framework, stock, model, 0)


@pytest.mark.parametrize("nests", [False, True])
def test_one_that_is_replaced_during_the_call(eager_framework, twins, nests):
    assert_alike(eager_framework, *twins(Swapping, nests), None)


def test_one_that_calls_itself(eager_framework, twins):
    assert_alike(eager_framework, *twins(Endless), None)


def test_torch_compile_traces_it_whole(pytorch):
    torch, graphs = pytorch.library, []

    class Delegating(torch.nn.Module):
        def forward(self, x):
            return self.processor(self, x)

    stock, model = blocks.twins(
        pytorch.api, torch, lambda: blocks.block(Delegating, project=torch.nn.Linear(8, 8), processor=Processor())
    )
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    x = random_tensor(torch, (3, 8))
    assert_close(compiled(x).detach(), stock(x).detach())
    assert "l2_normalize" in graphs[0].code
