"""What each release stored opens whole. tests/stored/make_files.py made the files."""

import copy
import io
import lzma
import pickle
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest

from lightop._tools.tune import choices
from lightop._tools.tune.convolution import Convolution, Problem
from lightop._tools.tune.devices import DEVICES
from tests import ROOT
from tests.models.pickles import through_pickle

STORED = ROOT / "tests/stored"
RELEASES = sorted(path.name for path in STORED.glob("*.*.*/"))
pytestmark = [pytest.mark.cpu, pytest.mark.parametrize("release", RELEASES)]


def opened(release, name):
    return io.BytesIO(lzma.decompress((STORED / release / f"{name}.xz").read_bytes()))


def pickles(driver, release):
    if driver.framework != "torch":
        return pickle.load(opened(release, f"{driver.framework}_pickles"))
    import torch

    return torch.load(opened(release, "torch_pickles.pt"), weights_only=False)


def assert_gives(model, inputs, want):
    got = model(*inputs)
    got, want = ((y if hasattr(y, "shape") else y[0]).detach().numpy() for y in (got, want))
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-4 * np.abs(want).max())


def test_pickles_give_their_results_and_are_stored_again_by_public_names(eager_framework, release):
    api = eager_framework.api
    for name, (model, inputs, want) in pickles(eager_framework, release)["cases"].items():
        # Before its first call, whose tensors may be too small for fusing to pay.
        assert name == "function" or any(entry.fused for entry in api.explain(model)), name
        assert_gives(model, inputs, want)
        if name == "function":
            assert through_pickle(model) is model
            continue
        for twin in (through_pickle(model), copy.deepcopy(model)):
            assert_gives(twin, inputs, want)
            assert api.explain(twin) == api.explain(model), name  # a report reflects the calls so far


def test_packed_experts(eager_framework, release):
    stored, api = pickles(eager_framework, release), eager_framework.api
    assert type(stored["experts"]) is api.ExpertWeights
    assert_gives(api.nn.MoEGemm(through_pickle(stored["experts"])), *stored["cases"]["MoEGemm"][1:])


def test_a_pickle_imports_lightop_by_itself(pytorch, release):
    script = "import lzma, sys, torch; cases = torch.load(lzma.open(sys.argv[1]), weights_only=False)['cases']\n"
    script += "model, inputs, want = cases['norms']; torch.testing.assert_close(model(*inputs), want)"
    subprocess.run([sys.executable, "-c", script, STORED / release / "torch_pickles.pt.xz"], check=True)


def empty_layers(api):
    def experts(outs):
        return api.ExpertWeights.empty(2, outs, 64, bits=4, group_size=32)

    return {"MoEGemm": api.nn.MoEGemm(experts(64)), "FusedExperts": api.nn.FusedExperts(experts(128), experts(64))}


def test_pytorch_states(pytorch, release):
    import torch

    layers = empty_layers(pytorch.api) | {"W8A8Linear": pytorch.api.nn.W8A8Linear(8, 16)}
    for name, (state, inputs, want) in torch.load(opened(release, "torch_states.pt")).items():
        layers[name].load_state_dict(state)
        assert_gives(layers[name], inputs, want)


def test_an_exported_program(pytorch, release):
    import torch

    inputs, want = torch.load(opened(release, "torch_export.pt"))
    program = torch.export.load(opened(release, "torch_export.pt2"))
    with torch.no_grad():
        torch.testing.assert_close(program.module()(*inputs), want, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["every_family", "optimised", "optimised_with_onednn"])
def test_paddle_programs(paddlepaddle, release, name, tmp_path):
    import paddle

    with tarfile.open(fileobj=opened(release, "paddle_programs.tar")) as archive:
        archive.extractall(tmp_path, filter="data")
    x, *results = np.load(tmp_path / name / "values.npz").values()
    prefix, x = tmp_path / name / "model", paddle.to_tensor(x)
    config = paddle.inference.Config(f"{prefix}.json", f"{prefix}.pdiparams")
    config.disable_glog_info()
    runs = [paddle.inference.create_predictor(config).run([x])]
    if name == "every_family":
        runs.append(paddle.jit.load(str(prefix))(x))
    for got in runs:
        for y, want in zip(got, results, strict=True):
            np.testing.assert_allclose(y.numpy(), want, rtol=0, atol=1e-4 * np.abs(want).max())


def test_paddle_states(paddlepaddle, release):
    import paddle

    layers, cases = empty_layers(paddlepaddle.api), pickles(paddlepaddle, release)["cases"]
    for name, state in paddle.load(opened(release, "paddle_states")).items():
        assert layers[name].set_state_dict(state) == ([], [])
        assert_gives(layers[name], *cases[name][1:])


def test_a_tuning_file_still_names_its_problems_and_tactics(device_kernels, release, tmp_path):
    path = Path(shutil.copy(STORED / release / "tuning.txt", tmp_path))
    stored = choices.read(path)
    assert len(stored) == 2
    for key, tactic in stored.items():
        convolution = Convolution(Problem.from_key(key), DEVICES["cpu"]())
        assert convolution.key.split()[3:] == key.split()[3:]  # after the machine's name
        assert tactic in convolution.tactics
    choices.store(path, {"conv cpu another": "baseline"})
    assert choices.read(path) == stored | {"conv cpu another": "baseline"}
