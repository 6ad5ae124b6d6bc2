"""A forward that is past the limits on source is left as it is, and `explain` says why."""

import runpy

import pytest
import torch

import lightop.torch as ops
from lightop._fuse import lift

SOURCE = """
import torch

class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.LayerNorm(8)

    def forward(self, x):
        {}
        return self.norm(x + x.sin())
"""


def branches(count):
    return "\n        el".join(f"if len(x) == {size}: x = x * {size}" for size in range(count))


def after_calls(count):
    """In a branch, where each call indents the rest."""
    return "if len(x): " + "x = self.norm(x + sum(x)); " * count


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        pytest.param(branches(50), None, id="within"),
        pytest.param(branches(150), "is nested more than 64 deep", id="branches"),
        pytest.param("x = " + " + ".join(["x"] * 300), "is nested more than 64 deep", id="sum"),
        pytest.param("x = x; " * 2500, "has more than 10,000 syntax nodes", id="long"),
        pytest.param(after_calls(59), None, id="calls within"),
        pytest.param(after_calls(61), "would be fused after more than 60 calls of other code", id="calls"),
        pytest.param("#" * (4 << 20), "is in a file of more than 4 MB", id="large file"),
        pytest.param("x = " + " + ".join(["x"] * 1500), "is nested more than 64 deep", id="past the stack"),
    ],
)
def test_limits(code, reason, device, tmp_path):
    (tmp_path / "layer.py").write_text(SOURCE.format(code))
    layer, x = runpy.run_path(str(tmp_path / "layer.py"))["Layer"]().to(device), torch.randn(2, 8, device=device)
    stock = layer(x)
    torch.testing.assert_close(ops.optimize(layer)(x), stock)
    whole = next(iter(ops.explain(layer)))
    assert whole.fused if reason is None else (whole.fused, whole.detail) == (False, f"its forward {reason}")


HELPER = """
def checked(x):
    try:
        return x.checked
    except AttributeError:
        return x
"""


def test_more_calls_of_a_helper_with_a_try_need_no_more_readings(tmp_path, monkeypatch):
    readings, read = [], lift._Lifter.forward
    monkeypatch.setattr(lift._Lifter, "forward", lambda *given: readings.append(calls) or read(*given))
    for calls in (1, 20):
        (file := tmp_path / f"layer{calls}.py").write_text(SOURCE.format("x = checked(x); " * calls) + HELPER)
        layer = runpy.run_path(str(file))["Layer"]()
        assert next(iter(ops.explain(ops.optimize(layer)))).fused
    assert 0 < readings.count(20) <= readings.count(1)
