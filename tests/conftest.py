"""Chooses the frameworks and devices, and runs each test that takes a driver once for each."""

import importlib.util
import os
from pathlib import Path

import hypothesis
import pytest

from lightop._core import abi
from tests import ROOT, drivers, sampling

hypothesis.settings.register_profile(
    "lightop", derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("lightop")

# The drivers that each fixture stands for.
DRIVER_FIXTURES = {
    "driver": lambda key: True,
    "eager": lambda key: key.mode != "graph",
    "c_abi": lambda key: key.framework == "c",
    "device_kernels": lambda key: key.framework == "c" and key.mode == drivers.driver_class("c").modes(key.device)[-1],
    "cpu_c_abi": lambda key: key.framework == "c" and key.device == "cpu",
    "gpu_c_abi": lambda key: key.framework == "c" and key.device != "cpu",
    "framework": lambda key: key.framework != "c",
    "paddle_or_oneflow": lambda key: key.framework in ("paddle", "oneflow"),
    "eager_framework": lambda key: key.mode == "eager",
    "eager_paddle_or_oneflow": lambda key: key.framework in ("paddle", "oneflow") and key.mode == "eager",
    "pytorch": lambda key: key.framework == "torch" and key.mode == "eager",
    "paddlepaddle": lambda key: key.framework == "paddle" and key.mode == "eager",
}


@pytest.fixture
def seeded_paddle_on_cpu():
    import paddle

    paddle.set_device("cpu")
    paddle.seed(0)


@pytest.fixture(autouse=True)
def own_kernels(request, monkeypatch):
    """The generic checks are of lightop's kernels, also on a device where the teller would leave them out."""
    spec = request.node.callspec.params.get("spec") if hasattr(request.node, "callspec") else None
    if target := getattr(spec, "forcing", None):
        monkeypatch.setattr(target, lambda *arguments: True)


def pytest_addoption(parser):
    installed = [name for name in drivers.FRAMEWORKS if name == "c" or importlib.util.find_spec(name)]
    parser.addoption(
        "--frameworks",
        default=",".join(installed),
        help="of c (the C ABI), torch, paddle and oneflow; one that is named and does not work is a failure",
    )
    parser.addoption("--full", action="store_true", help="every case on every driver, in place of a sample")
    parser.addoption("--emulator", type=Path, help="a library built from tests/emulator, whose GPU is then the device")
    parser.addoption("--devices", help="of cpu and cuda; by default all that each framework can use")
    parser.addoption("--unwritten-workspace", action="store_true", help="for initcheck: the C driver poisons none")
    parser.addoption("--library", type=Path, help="another build of liblightop.so, for the C ABI's tests")
    parser.addoption("--random-calls", type=int, default=3, help="how many each test of test_random_calls.py makes")
    parser.addoption("--random-seed", type=int, default=0, help="for those calls")


def chosen_frameworks(config):
    return config.getoption("frameworks").split(",")


def chosen_devices(config, framework):
    chosen = "emulated" if config.getoption("emulator") else config.getoption("devices")
    return chosen.split(",") if chosen else drivers.driver_class(framework).devices()


def pytest_report_header(config):
    extent = "the full sweeps" if config.getoption("full") else "a sample of the sweeps; --full runs all"
    return [f"lightop: {extent}"] + [
        f"lightop: {name} on {', '.join(chosen_devices(config, name))}"
        if name in chosen_frameworks(config)
        else f"lightop: {name} is not tested in this run"
        for name in drivers.FRAMEWORKS
    ]


def framework_of(path):
    """That which a test's folder or file is named after, as in models/torch/ or test_torch_cuda.py."""
    names = [part.removeprefix("test_").split("_")[0] for part in path.relative_to(ROOT).with_suffix("").parts]
    return next((name for name in names if name in drivers.ADAPTERS), None)


def pytest_ignore_collect(collection_path, config):
    return framework_of(collection_path) not in (None, *chosen_frameworks(config)) or None


@pytest.hookimpl(trylast=True)  # so that a test's drivers run in a row, and share its cases
def pytest_generate_tests(metafunc):
    config = metafunc.config
    keys = [
        drivers.Key(framework, mode, device)
        for framework in chosen_frameworks(config)
        for device in chosen_devices(config, framework)
        for mode in drivers.driver_class(framework).modes(device)
    ]
    for fixture, applies in DRIVER_FIXTURES.items():
        if fixture in metafunc.fixturenames:
            metafunc.parametrize(fixture, [drivers.make(key) for key in keys if applies(key)], ids=str)
    if "device" in metafunc.fixturenames and (framework := framework_of(metafunc.definition.path)):
        metafunc.parametrize("device", chosen_devices(config, framework))


@pytest.hookimpl(tryfirst=True)  # before -k and -m choose among the rest
def pytest_collection_modifyitems(config, items):
    """Deselects what cannot apply to this run's devices or is not in its sample, so a skip means a lack."""

    def applies(item):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if any(name in parameters and not isinstance(parameters[name], drivers.Driver) for name in DRIVER_FIXTURES):
            return False
        devices = [p.device for p in parameters.values() if isinstance(p, drivers.Driver)] + [parameters.get("device")]
        on_hip = abi.is_hip() and bool({"cuda", "emulated"} & set(devices))
        if item.get_closest_marker("emulated_cuda") and (on_hip or "emulated" not in devices):
            return False
        if item.get_closest_marker("nvidia" if on_hip else "hip"):
            return False
        return all(wanted in devices for wanted in ("cpu", "cuda") if item.get_closest_marker(wanted))

    chosen = list(filter(applies, items))
    chosen = set(chosen if config.getoption("full") else sampling.sample(chosen))
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = [item for item in items if item in chosen]
    for item in items:
        if driver := sampling.driver_of(item):
            item.add_marker("driver")
        if framework_of(item.path) or (driver and driver.framework in drivers.ADAPTERS):
            item.add_marker("adapter")


def pytest_configure(config):
    # For the scripts that tests start.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    if library := config.getoption("emulator") or config.getoption("library"):
        abi.LIBRARY_PATH = library.absolute()
    drivers.driver_class("c").poisons_workspace = not config.getoption("unwritten_workspace")
    config.addinivalue_line("markers", "cpu: applies to the CPU alone")
    config.addinivalue_line("markers", "cuda: applies to CUDA devices alone")
    config.addinivalue_line("markers", "emulated_cuda: applies to the emulator's CUDA cards alone")
    config.addinivalue_line("markers", "hip: applies to a HIP build's GPU alone")
    config.addinivalue_line("markers", "nvidia: applies to all but that GPU")
    config.addinivalue_line("markers", "driver: set on each test that takes one")
    config.addinivalue_line("markers", "adapter: set on each test whose driver or path names a framework")
    for marker in sampling.MARKERS:
        config.addinivalue_line("markers", marker)
