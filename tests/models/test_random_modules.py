"""No random module is fused wrongly: results, writes to inputs, buffers and gradients are the stock ones."""

import importlib.util
import re
import warnings

import numpy as np
import pytest

from tests.models import blocks
from tests.models.random_modules import module_source

pytestmark = pytest.mark.cpu


def module_class(driver, seed, folder):
    library, is_paddle = driver.library, driver.framework == "paddle"
    nn, file = library.nn, folder / f"random_{seed}.py"
    file.write_text(module_source(seed, driver.framework))
    spec = importlib.util.spec_from_file_location(file.stem, file)
    module = importlib.util.module_from_spec(spec)

    def parameter():
        return library.create_parameter([4], "float32") if is_paddle else nn.Parameter(library.ones(4))

    names = ("Layer", "BatchNorm2D") if is_paddle else ("Module", "BatchNorm2d")
    module.Module, module.BatchNorm = (getattr(nn, name) for name in names)
    module.lib, module.nn, module.F, module.parameter = library, nn, nn.functional, parameter
    spec.loader.exec_module(module)
    return module.Random


def observed(driver, model, seed, with_gradients):
    """All that two calls leave behind."""
    library, seen = driver.library, []
    for extra in (None, blocks.random_tensor(library, (4, 4, 4, 4), 3)):
        inputs = [blocks.random_tensor(library, (4, 4, 4, 4), seed + index) for index in range(2)]
        if with_gradients:
            inputs[0].requires_grad_(True)
            results = model(*inputs, extra)
            sum((y * y).mean() for y in [*results, inputs[0]]).backward()
            seen += [inputs[0].grad, *(p * 0 + 1234 if p.grad is None else p.grad for p in model.parameters())]
        else:
            with library.no_grad():
                results = model(*inputs, extra)
        seen += [*results, *inputs]
    return [np.array(tensor.detach().numpy()) for tensor in (*seen, *model.state_dict().values())]


def check(driver, seed, folder):
    """Returns whether anything beyond a lone norm was fused."""
    make, api = module_class(driver, seed, folder), driver.api
    is_fused = False
    # OneFlow does not notice a write to a tensor that backward needs, and its own gradients are then wrong.
    may_write = re.search(r"[*+]= |scribbler", module_source(seed, driver.framework).partition("kept = []")[2])
    modes = [(False, False), (True, False), *[(True, True)] * (driver.framework != "oneflow" or not may_write)]
    for training, with_gradients in modes:
        stock, model = blocks.twins(api, driver.library, make)
        for each in (stock, model):
            each.train() if training else each.eval()
        try:
            want = observed(driver, stock, seed, with_gradients)
        except Exception:  # it writes to a tensor that backward needs, or broadcasts in place
            continue
        if not all(np.isfinite(array).all() and np.abs(array).max() < 1e4 for array in want):
            continue
        for got, wanted in zip(observed(driver, model, seed, with_gradients), want, strict=True):
            np.testing.assert_allclose(got, wanted, rtol=0, atol=2e-3 * max(np.abs(wanted).max(), 1))
        is_fused |= type(model) is not make
    return is_fused


def test_random_modules(eager_framework, monkeypatch, tmp_path, pytestconfig):
    if eager_framework.framework != "torch":
        blocks.fuse_at_any_size(eager_framework.api, monkeypatch)
    warnings.simplefilter("ignore")
    seeds, fused = (
        range((1500 if pytestconfig.getoption("full") else 100) // (1 if eager_framework.framework == "torch" else 4)),
        0,
    )
    for seed in seeds:
        try:
            fused += check(eager_framework, seed, tmp_path)
        except Exception as error:
            source = module_source(seed, eager_framework.framework).partition("kept = []")[2]
            raise AssertionError(f"seed {seed}:{source}") from error
    assert len(seeds) / 3 < fused < len(seeds)
