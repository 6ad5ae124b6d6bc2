"""`lightop check` passes on the real ops, and fails on wrong ones."""

import pytest

from lightop._ops import FORMULAS
from lightop._tools import check as tool
from lightop._tools.bench.host import make_host
from lightop._tools.cli import main


@pytest.fixture
def host(eager_framework):
    return make_host(eager_framework.framework, eager_framework.device)


@pytest.fixture
def check(eager_framework, capsys):
    def run(*options):
        status = main(["check", "--framework", eager_framework.framework, "--device", eager_framework.device, *options])
        return status, capsys.readouterr().out

    return run


def test_the_real_ops_pass(check):
    status, output = check()
    assert status == 0, output
    assert sum(line.endswith(" ok") for line in output.splitlines()) == sum(len(f.examples) for f in FORMULAS.values())


def _raise(y):
    raise RuntimeError("no kernel image")


@pytest.mark.parametrize(
    ("op", "fault", "message"),
    [
        ("layernorm", lambda y: y + y.detach() * 1e-4, "forward is off by 0.0001, and the limit is 1e-05"),
        ("layernorm", lambda y: y + (y - y.detach()) * 1e-3, "backward is off by 0.001, and"),
        ("layernorm", lambda y: y + (y.detach() + 3).sqrt() * 0, "forward is off by nan"),
        ("layernorm", _raise, "RuntimeError: no kernel image"),
        ("add_dropout", lambda y: y.flip([0]), "forward is off by"),
    ],
)
def test_a_wrong_op_fails(op, fault, message, check, host, monkeypatch):
    real = getattr(host.api, op)
    monkeypatch.setattr(host.api, op, lambda *tensors, **options: fault(real(*tensors, **options)))
    monkeypatch.setattr(tool, "FORMULAS", {name: FORMULAS[name] for name in (op, "softmax")})
    status, output = check("--dtype", "float32")
    assert status == 1
    assert f"{op} in float32: {message}" in output
    assert sum(line.endswith(" FAILED") for line in output.splitlines()) == 1
    assert "1 of 2 checks passed" in output
