"""Code that optimize does not read may write to a tensor that a kernel keeps, and the stock code does not."""

import pytest

from tests.models import blocks
from tests.models.blocks import assert_close, is_paddle, random_tensor

pytestmark = pytest.mark.cpu


def norms(library):
    """Their stock code keeps only what is left of its input once the mean is taken away."""
    nn, F = blocks.layers_of(library), library.nn.functional

    def normalise(x):
        centred = x - x.mean(-1, keepdim=True)
        return centred * library.rsqrt((centred * centred).mean(-1, keepdim=True) + 0.1)

    class OfInput(nn.Module):
        def forward(self, x):
            return normalise(x) * self.linear.bias, x

    class OfSum(nn.Module):
        def forward(self, x):
            total = x + library.tanh(x)
            return normalise(total) * self.linear.bias, total

    class OfProduct(nn.Module):
        def forward(self, x):
            doubled = x * 2
            return normalise(doubled) * self.linear.bias, doubled

    class Attention(nn.Module):
        def forward(self, x):
            q = (x * self.linear.bias).unsqueeze(0)
            k = q.transpose([0, 2, 1]) if is_paddle(library) else q.transpose(1, 2)
            y = library.matmul(F.softmax(library.matmul(q, k), -1), q)
            return y * 1, y

    class AttentionWithAMask(nn.Module):
        def attend(self, q, mask=None):
            scores = library.matmul(q, q.transpose([0, 2, 1]) if is_paddle(library) else q.transpose(1, 2))
            if mask is not None:
                scores = scores + mask
            return library.matmul(F.softmax(scores, -1), q)

        def forward(self, x):
            masks = x * 0.5
            return self.attend((x * self.linear.bias).unsqueeze(0), masks[:, :4]) * 1, masks

    classes = OfInput, OfSum, OfProduct, Attention, AttentionWithAMask
    return {cls.__name__: lambda cls=cls: blocks.block(cls, linear=nn.Linear(8, 8)) for cls in classes}


def gradients(library, model, x_wants_gradient, run=lambda model, x: model(x), writes=True):
    leaf = random_tensor(library, (4, 8))
    setattr(
        leaf, *(("stop_gradient", not x_wants_gradient) if is_paddle(library) else ("requires_grad", x_wants_gradient))
    )
    y, kept = run(model, leaf * 2)
    if writes:
        kept.add_(random_tensor(library, (4, 8), 2))
    (y * y * random_tensor(library, (4, 8), 3) + kept).sum().backward()
    return [model.linear.bias.grad, *[leaf.grad] * x_wants_gradient]


@pytest.mark.parametrize("x_wants_gradient", [True, False])
@pytest.mark.parametrize("name", ["OfInput", "OfSum", "OfProduct", "Attention", "AttentionWithAMask"])
def test_a_write_by_the_caller_changes_no_gradient(eager_framework, monkeypatch, name, x_wants_gradient):
    """Nothing would tell of one on OneFlow, so there it may also come first in a later step."""
    library, api = eager_framework.library, eager_framework.api
    blocks.fuse_attention_at_any_size(monkeypatch)
    if eager_framework.framework != "torch":
        blocks.fuse_at_any_size(api, monkeypatch)
    stock, model = blocks.twins(api, library, norms(library)[name])
    for step in range(4):
        writes = step > 1 or eager_framework.framework != "oneflow"
        both = [gradients(library, each, x_wants_gradient, writes=writes) for each in (model, stock)]
        for got, want in zip(*both, strict=True):
            assert_close(got, want)
    assert any(entry.fused for entry in api.explain(model))


@pytest.mark.parametrize("first_step", [0, 3])
@pytest.mark.parametrize("name", ["OfInput", "OfSum", "Attention"])
def test_a_write_inside_a_checkpoint_changes_no_gradient(pytorch, monkeypatch, name, first_step):
    """There PyTorch does not check what backward reads. The layer runs twice in each, and only one call is followed."""
    torch = pytorch.library
    from torch.utils.checkpoint import checkpoint

    def block(model, x):
        y, kept = model(x * 1)
        again = model(x * 2)[0]
        return y * (kept.mul_(3) if step >= first_step else kept).sin() + again, x * 1

    def run(model, x):
        return checkpoint(block, model, x, use_reentrant=False)

    blocks.fuse_attention_at_any_size(monkeypatch)
    stock, model = blocks.twins(pytorch.api, torch, norms(torch)[name])
    for step in range(5):  # noqa: B007
        torch.testing.assert_close(
            *(gradients(torch, each, True, run) for each in (model, stock)), rtol=1e-4, atol=1e-4
        )
    assert any(entry.fused for entry in pytorch.api.explain(model))


def assert_late_write_is_harmless(driver, hooks):
    library = driver.library

    def run(model, x):
        with hooks(lambda tensor: tensor, lambda tensor: tensor):
            return model(x)

    stock, model = blocks.twins(driver.api, library, norms(library)["OfInput"])
    for step in range(5):
        both = [gradients(library, each, True, run, writes=step >= 3) for each in (model, stock)]
        for got, want in zip(*both, strict=True):
            assert_close(got, want)
    assert any(entry.fused for entry in driver.api.explain(model))


def test_a_late_write_under_pytorchs_saving_hooks_changes_no_gradient(pytorch):
    assert_late_write_is_harmless(pytorch, pytorch.library.autograd.graph.saved_tensors_hooks)


def test_a_late_write_under_paddles_saving_hooks_changes_no_gradient(paddlepaddle, monkeypatch):
    blocks.fuse_at_any_size(paddlepaddle.api, monkeypatch)
    assert_late_write_is_harmless(paddlepaddle, paddlepaddle.library.autograd.saved_tensors_hooks)


def test_a_checkpoint_ends_the_copying_too(pytorch):
    torch = pytorch.library
    from torch.utils.checkpoint import checkpoint

    model = pytorch.api.optimize(norms(torch)["OfInput"]())

    def copies():
        with torch.profiler.profile() as profile:
            checkpoint(model, torch.randn(4, 8, requires_grad=True) * 2, use_reentrant=False)[
                0
            ].square().sum().backward()
        return any(event.name == "aten::clone" for event in profile.events())

    assert [copies() for _ in range(3)] == [True, False, False]


def test_copying_ends_for_a_layer_whose_input_is_left_alone_and_not_for_another(pytorch):
    torch = pytorch.library
    from torch.multiprocessing.reductions import StorageWeakRef

    make = norms(torch)["OfInput"]
    (stock, model), other = blocks.twins(pytorch.api, torch, make), pytorch.api.optimize(make())

    def keeps_its_input():
        x = torch.randn(4, 8)
        memory, y = StorageWeakRef(x.untyped_storage()), other(x)[0]
        del x
        is_kept = not memory.expired()
        y.sum().backward()
        return is_kept

    assert [keeps_its_input() for _ in range(3)] == [False, True, True]
    assert type(other) is type(model)
    for _ in range(3):
        torch.testing.assert_close(*(gradients(torch, each, False) for each in (model, stock)))
