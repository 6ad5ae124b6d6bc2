"""A function that a layer calls is fused in a copy, where its body cannot stand in the layer's."""

import functools
import sys

import pytest

from tests.models import blocks
from tests.models.blocks import assert_close, counted_ops, random_tensor

pytestmark = pytest.mark.cpu
calls = []


def counted(function):
    @functools.wraps(function)
    def wrapper(*arguments, **options):
        calls.append((function.__name__, function.__code__.co_varnames))
        return function(*arguments, **options)

    return wrapper


@counted
def unit(x, scale=None, **ignored):
    y = x * ((x * x).sum(-1, keepdim=True) + 0.1).rsqrt()
    if scale is None:
        from math import e as scale
    return y * scale


def outer(x, **options):
    return unit(x + 1, **options)


@pytest.mark.parametrize("options", [{}, {"scale": 2.0, "other": 1}], ids=str)
def test_decorators_options_and_patches_take_effect(eager_framework, monkeypatch, options):
    library, api = eager_framework.library, eager_framework.api
    if eager_framework.framework != "torch":
        blocks.fuse_at_any_size(api, monkeypatch)

    class Caller(blocks.layers_of(library).Module):
        def forward(self, x, **options):
            return outer(x, **options)

    (stock, model), x = blocks.twins(api, library, Caller), random_tensor(library, (3, 8))
    calls.clear()
    assert_close(model(x, **options), stock(x, **options))
    assert calls == [("unit", ("x", "scale", "ignored", "y"))] * 2
    with counted_ops(api) as counts:
        model(random_tensor(library, (5 + len(options), 8)), **options)
    assert counts == {"l2_normalize": 1}

    for name in ("unit", "outer"):
        monkeypatch.setattr(sys.modules[__name__], name, lambda x, name=name, **options: x * len(name))
        assert_close(model(x, **options), stock(x, **options))


def test_a_function_that_forward_defines_is_fused_unless_it_has_state(eager_framework, monkeypatch):
    library, api = eager_framework.library, eager_framework.api
    if eager_framework.framework != "torch":
        blocks.fuse_at_any_size(api, monkeypatch)

    class Defining(blocks.layers_of(library).Module):
        def forward(self, x):
            def bare(x):
                return x * ((x * x).sum(-1, keepdim=True) + 0.1).rsqrt()

            def with_closure(y):
                return y + x

            def with_default(y, seen=[]):  # noqa: B006
                seen.append(y)
                return y * len(seen)

            def with_attribute(y):
                return y + 1

            with_attribute.calls = getattr(with_attribute, "calls", 0) + 1
            return with_attribute(with_default(with_closure(bare(x * 2)))) * with_attribute.calls

    stock, model = blocks.twins(api, library, Defining)
    for rows in (3, 5):
        x = random_tensor(library, (rows, 8))
        with counted_ops(api) as counts:
            assert_close(model(x), stock(x))
        assert counts == {"l2_normalize": 1}
