"""The fixtures that the tests of `generate` share."""

import logging

import pytest

from tests.models.torch.decoders import tiny
from tests.models.torch.stand_in_graph import StandIn


@pytest.fixture
def log(caplog, monkeypatch):
    caplog.set_level(logging.INFO, "lightop.generate")
    monkeypatch.setattr(caplog.handler, "filters", [logging.Filter("lightop")])
    return caplog


@pytest.fixture
def graphs(device, monkeypatch):
    return StandIn(monkeypatch) if device == "cpu" else None


@pytest.fixture
def unfused(request, monkeypatch):
    """Reading each new class of layer takes most of a test's time."""
    if not request.config.getoption("full"):
        for module in ("steps", "captured"):
            monkeypatch.setattr(f"lightop.torch.generation.{module}.fuse", lambda twin, model: None)


@pytest.fixture
def llama(device, graphs):
    return tiny(device=device)
