"""`generate` uses no graph or twin that could differ from the model."""

import copy
import functools
import sys

import pytest
import torch

import lightop.torch as ops
from lightop.torch.generation import cuda
from lightop.torch.generation.cache import Uncovered
from lightop.torch.generation.dry_step import DryStep
from tests.models.torch.decoders import EAGER, GRAPH, STEPS, assert_as_stock, prompt


class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = []

    def forward(self, x):
        self.calls.append(None)
        return x.roll(len(self.calls) // 6, -1)


class Branching(torch.nn.Module):
    def forward(self, x):
        return x if x[0, -1, 0] > 0 else -x


class Listing(torch.nn.Module):
    def forward(self, x):
        return x.roll(x[0, -1].argmax().tolist(), -1)


@pytest.mark.parametrize("part", [Counting, Branching, Listing])
def test_a_step_that_depends_on_python_is_not_captured(llama, unfused, log, part):
    llama.model.norm = part()
    got = ops.generate(copy.deepcopy(llama), **prompt(llama), max_new_tokens=STEPS)
    assert got.equal(llama.generate(**prompt(llama), max_new_tokens=STEPS))
    assert [message.partition(":")[0] for message in log.messages] == ["no CUDA graph", EAGER]


STRENGTH = 1.0


def scaled_by_a_global(x):
    return x * STRENGTH


@pytest.mark.parametrize("patched", ["method", "function", "attribute"])
def test_a_patch_that_reads_a_variable_is_not_captured(llama, unfused, log, monkeypatch, patched):
    code, strengths = sys.modules[type(llama).__module__], [1.0]
    forward, rotate_half = code.LlamaMLP.forward, code.rotate_half
    if patched == "method":
        patch = functools.wraps(forward)(lambda layer, x: forward(layer, x) * strengths[0])
        monkeypatch.setattr(code.LlamaMLP, "forward", patch)
    elif patched == "function":
        monkeypatch.setattr(code, "rotate_half", lambda x: scaled_by_a_global(rotate_half(x)))
    else:
        del llama.model.layers[0].mlp.act_fn
        llama.model.layers[0].mlp.act_fn = scaled_by_a_global

    def steer(ids, scores):
        strengths[0] = globals()["STRENGTH"] = -3.0 if 12 < ids.shape[1] < 18 else 1.0
        return scores

    assert_as_stock(llama, logits_processor=[steer])
    assert "reads the variable" in log.messages[0]
    assert log.messages[1:] == [EAGER]


@pytest.mark.parametrize("change", ["attribute", "hook"])
@pytest.mark.parametrize("role", ["logits_processor", "stopping_criteria"])
def test_a_callback_may_change_the_model(llama, unfused, log, role, change):
    attention, handles = llama.model.layers[0].self_attn, []
    scaling = attention.scaling

    def steer(ids, scores):
        if ids.shape[1] == 13 and change == "attribute":
            attention.scaling = -scaling
        elif ids.shape[1] == 13:
            handles.append(attention.o_proj.register_forward_hook(lambda layer, inputs, y: -y))
        elif ids.shape[1] == 18:
            attention.scaling = scaling
            while handles:
                handles.pop().remove()
        return scores if role == "logits_processor" else torch.zeros_like(ids[:, 0], dtype=torch.bool)

    assert_as_stock(llama, **{role: [steer]})
    assert GRAPH in log.text
    assert log.messages[-1] == "the stock model takes the steps: a callback has changed it"


class Fickle(torch.nn.Module):
    """Fails on a twin's fourth step, after the layers have added to the cache."""

    def __init__(self):
        super().__init__()
        self.calls, self.original = 0, id(self)

    def forward(self, x):
        self.calls += 1
        assert id(self) == self.original or self.calls < 5
        return x


def test_the_model_takes_over_from_a_twin_that_fails(llama, unfused, log):
    wanted = llama.generate(**prompt(llama), max_new_tokens=STEPS)
    llama.model.norm = torch.nn.Sequential(llama.model.norm, Fickle())
    assert ops.generate(llama, **prompt(llama), max_new_tokens=STEPS).equal(wanted)
    assert log.messages[-1].startswith("the stock model takes the steps: AssertionError")


def test_a_graph_that_goes_wrong_is_not_used(llama, unfused, log, monkeypatch):
    def replay(graph):
        graph.outputs.logits.zero_()

    monkeypatch.setattr(cuda.Graph, "replay", replay)
    with pytest.warns(UserWarning, match="not the model's"):
        assert_as_stock(llama)
    assert GRAPH not in log.text


@pytest.mark.cpu
def test_the_stand_in_repeats_a_stale_value(device, graphs):
    x, factors = torch.ones(2), [2.0]
    graph = cuda.Graph(lambda: x * factors[0], x.device)
    assert graph.outputs.isnan().all()
    factors[0] = 5.0
    x.fill_(3)
    graph.replay()
    assert graph.outputs.tolist() == [6, 6]


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (lambda x: x.sum().item(), "waits"),
        (lambda x: x[x > 0], "waits"),
        (lambda x: x.nonzero(), "waits"),
        (lambda x: x.cpu(), "host"),
        (lambda x: torch.ones(2).to(x.device), "host"),
        (lambda x: x[0].copy_(torch.tensor(1.0)), "host"),
        (lambda x: x * torch.tensor([1.0, 2.0]), "host"),
        (lambda x: torch.zeros(1).add_(1), "host"),
        (lambda x: torch.rand_like(x), "random"),
    ],
)
def test_the_dry_step_refuses(step, reason):
    x = torch.ones(2, device="meta")
    with DryStep(x.device):
        assert (x[x.long()] * torch.tensor(2.0)).shape == (2,)
        with pytest.raises(Uncovered, match=reason):
            step(x)
