"""A sample of benchmarks/architectures.py: results stay, and no less runs in lightop than its table records."""

import contextlib
import csv
import importlib
from pathlib import Path

import pytest
import torch

import lightop.torch as ops
from lightop._core.break_evens import NEVER
from lightop.torch._kit import TorchKit
from tests.models.blocks import counted_ops, fuse_attention_at_any_size

pytestmark = [pytest.mark.cpu, pytest.mark.usefixtures("pytorch")]
FOLDER = Path(__file__).parents[3] / "benchmarks"
TABLE = csv.DictReader((FOLDER / "results/architectures/all.csv").read_text().splitlines())
RECORDED = {(row["library"], row["architecture"]): row for row in TABLE}
OF_TRANSFORMERS = ["clip", "distilbert", "gemma3_text", "gpt2", "mixtral", "phi3", "qwen3", "roberta", "vit", "whisper"]
SAMPLE = [
    *(("transformers", name) for name in OF_TRANSFORMERS),
    *(("transformers", name) for name in ("mamba2", "qwen3_5_text", "parakeet_encoder")),
    ("timm", "eva02_tiny_patch14_224"),
    ("diffusers", "FluxTransformer2DModel"),
    ("diffusers", "SanaTransformer2DModel"),
]


@pytest.fixture
def survey(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # so that the script's own setting is undone
    return importlib.import_module("architectures").survey


@pytest.mark.parametrize(("library", "name"), SAMPLE)
def test_an_architecture(survey, library, name):
    row, recorded = survey(library, name), RECORDED[library, name]
    assert row.outcome == "equal", row
    assert row.norms == int(recorded["norms"]) > 0
    assert row.norms_left <= int(recorded["norms_left"])
    assert row.activations_left <= int(recorded["activations_left"])


@pytest.mark.parametrize(("library", "name"), SAMPLE[2::4])
def test_it_can_end_in_stock_code_after_any_call(survey, monkeypatch, library, name):
    script, guards, failing = importlib.import_module("architectures"), {}, None
    model, batch, stock = script._first_that_runs(library, name)
    monkeypatch.setattr(TorchKit, "still_holds", lambda _, guard, *held: guards.setdefault(guard, guard) is not failing)
    script.step(ops.optimize(model), batch)
    assert guards
    for failing in list(guards):
        assert script.distance(script.step(model, batch), stock) < script.TOLERANCE, failing.__code__.co_filename


@pytest.mark.parametrize("name", ["mimo_v2_flash", "gpt_oss"])
def test_padded_batches_where_attention_always_pays(survey, monkeypatch, name):
    """Sinks in some layers, or in all. They decide what a query that sees no key gets."""
    fuse_attention_at_any_size(monkeypatch, causal_attention=NEVER, padded_attention=NEVER)
    with counted_ops(ops) as counts:
        assert survey("transformers", name).outcome == "equal"
    assert counts["attention_bshd"] > 0


def test_a_wrong_fusion_is_seen_and_a_missing_one_is_counted(survey, monkeypatch):
    def with_another_epsilon(model):
        for layer in model.modules():
            if isinstance(layer, torch.nn.LayerNorm):
                layer.eps = 1e-3
        return model

    monkeypatch.setattr(ops, "optimize", with_another_epsilon)
    row = survey("transformers", "gpt2")
    assert (row.outcome, row.norms, row.norms_left, row.activations, row.activations_left) == ("differs", 5, 5, 2, 2)


def test_a_model_that_never_ends_is_given_up(survey, monkeypatch):
    def endless(name):
        while True:
            with contextlib.suppress(Exception):
                torch.ones(1)

    script = importlib.import_module("architectures")
    monkeypatch.setitem(script.BUILDERS, "timm", endless)
    monkeypatch.setattr(script, "MOST_SECONDS", 0.01)
    row = survey("timm", "resnet18")
    assert (row.outcome, row.detail) == ("unbuilt", "TooSlow: more than 0.01 s")
