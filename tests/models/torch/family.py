"""What every family's test of PyTorch's `optimize` checks. A family gives a `Family` for each small model."""

import contextlib
import copy
import io
from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch

import lightop.torch as ops
from tests.models.pickles import through_pickle


@dataclass(frozen=True)
class Family:
    name: str
    make: Callable  # () -> a small model, in which nothing is dropped
    run: Callable  # (model, device) -> its output on a fixed input, which takes the model's dtype
    ops: frozenset  # the lightop ops that a training step must call
    rate: float = 1e-3

    def __str__(self):
        return self.name

    def pair(self, device):
        """The stock model and its optimised copy. Norms and biases are moved off their trivial initial values."""
        torch.manual_seed(0)
        stock = self.make()
        with torch.no_grad():
            for parameter in stock.parameters():
                if parameter.dim() == 1:
                    parameter.add_(0.2 * torch.randn_like(parameter))
        stock.to(device).train()
        return stock, ops.optimize(copy.deepcopy(stock))

    def loss(self, model, device):
        y = self.run(model, device).float()
        return (y - torch.linspace(-1, 1, y.numel(), device=device).view(y.shape)).square().mean()

    def results(self, model, device):
        model.zero_grad()
        loss = self.loss(model, device)
        loss.backward()
        return loss.detach(), {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def report_of(model):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        ops.optimize(model, verbose=True)
    return printed.getvalue()


def called_ops(step):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step()
    return {
        event.key.removeprefix("lightop::") for event in profile.key_averages() if event.key.startswith("lightop::")
    }


def assert_same_results(got, want, tolerance=1e-4):
    """Each gradient is compared on the scale of the largest, since some are zero but for rounding."""
    torch.testing.assert_close(got[0], want[0], rtol=tolerance, atol=0)
    scale = max(grad.abs().max().item() for grad in want[1].values())
    torch.testing.assert_close(got[1], want[1], rtol=tolerance, atol=tolerance * scale)


class FamilyChecks:
    """A test class inherits these, and parametrises `family`."""

    @pytest.fixture(autouse=True)
    def exact_float32(self):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            yield

    def test_it_is_fused(self, family, device):
        _, fused = family.pair(device)
        assert not [entry for entry in ops.explain(fused) if not entry.fused and "no pattern" not in entry.detail]
        fused.to(torch.bfloat16 if device == "cuda" else torch.float32)  # there attention is fused only in 16 bits
        assert family.ops <= called_ops(lambda: family.loss(fused, device))

    @pytest.mark.parametrize("training", [True, False])
    def test_loss_gradients_and_buffers_stay(self, family, device, training):
        stock, fused = (model.train(training) for model in family.pair(device))
        assert_same_results(family.results(fused, device), family.results(stock, device))
        torch.testing.assert_close(fused.state_dict(), stock.state_dict(), rtol=1e-4, atol=1e-5)
        with torch.no_grad():
            torch.testing.assert_close(family.run(fused, device), family.run(stock, device), rtol=1e-4, atol=1e-4)

    @pytest.mark.sampled(3)
    def test_an_earlier_optimiser_follows_the_stock_loss_curve(self, family, device):
        def curve(change):
            model = family.pair(device)[0]
            optimiser = torch.optim.SGD(model.parameters(), lr=family.rate, momentum=0.9)
            change(model)
            losses = []
            for _ in range(50):
                losses.append(family.results(model, device)[0])
                optimiser.step()
            return torch.stack(losses)

        want = curve(lambda model: model)
        assert want[-1] < 0.99 * want[0]
        torch.testing.assert_close(curve(ops.optimize), want, rtol=1e-3, atol=0)

    def test_copies_pickles_and_a_second_call_change_nothing(self, family, device):
        stock, fused = family.pair(device)
        assert list(fused.state_dict()) == list(stock.state_dict())
        assert [p.stride() for p in fused.parameters()] == [p.stride() for p in stock.parameters()]
        want = family.results(stock, device)
        for model in (copy.deepcopy(fused), through_pickle(fused)):
            assert ops.explain(model) == ops.explain(fused) == ops.explain(ops.optimize(model))
            assert_same_results(family.results(model, device), want)

    def test_restore_gives_the_stock_model_back(self, family, device):
        stock, fused = family.pair(device)
        assert ops.restore(fused) is fused
        assert [type(layer) for layer in fused.modules()] == [type(layer) for layer in stock.modules()]
        assert [set(vars(layer)) for layer in fused.modules()] == [set(vars(layer)) for layer in stock.modules()]
        assert not called_ops(lambda: family.loss(fused, device))

    @pytest.mark.parametrize("autocast", [True, False], ids=["autocast", "cast"])
    def test_bfloat16_is_as_accurate_as_the_stock_models(self, family, device, autocast):
        stock, fused = family.pair(device)

        def result_and_gradients(model, narrow):
            with torch.autocast(device, torch.bfloat16, enabled=narrow and autocast):
                y = family.run(model.bfloat16() if narrow and not autocast else model, device)
            y.float().square().mean().backward()
            return y, torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])

        exact = result_and_gradients(copy.deepcopy(stock), narrow=False)
        rounded = [result_and_gradients(model, narrow=True) for model in (fused, stock)]
        for got, want, truth, margin in zip(*rounded, exact, (1.5, 2), strict=True):
            assert got.dtype == want.dtype
            assert (got - truth).norm() <= margin * (want - truth).norm()

    def test_hooks_that_come_later_all_run(self, family, device):
        def calls(model):
            seen = []
            for name, layer in model.named_modules():
                layer.register_forward_hook(lambda *_, name=name: seen.append(name))
            return family.results(model, device), seen

        (want, stock_calls), (got, fused_calls) = map(calls, family.pair(device))
        assert fused_calls == stock_calls
        assert_same_results(got, want)

    @pytest.mark.sampled(2)
    def test_it_compiles_whole(self, family, device):
        stock, fused = family.pair(device)
        torch.compiler.reset()
        fused.compile(backend="aot_eager", fullgraph=True)
        assert_same_results(family.results(fused, device), family.results(stock, device))
