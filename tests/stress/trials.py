"""What test_processes.py runs, each in a process of its own. Usage: trials.py FRAMEWORK MODE TRIAL [ARGUMENT]"""

import contextlib
import ctypes
import gc
import os
import resource
import signal
import sys
import tempfile
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests import drivers
from tests.stress.workloads import workload

THREADS = 8
CALLS = 100_000
MEGABYTE = 2**20


def threads(driver):
    """On the C ABI the threads make the first runs of all, so they also race to set up what is made on first use."""
    loads, start = [workload(driver, seed=seed, large=True) for seed in range(THREADS)], threading.Barrier(THREADS)

    def repeat(load):
        start.wait()
        return [load.results() for _ in range(3)]

    with ThreadPoolExecutor(THREADS) as pool:
        for load, results in zip(loads, list(pool.map(repeat, loads)), strict=True):
            assert results == [load.results()] * 3


def fork(driver):
    load = workload(driver, large=True)
    wanted = load.results()
    if (child := os.fork()) == 0:
        signal.alarm(60)
        try:
            if driver.framework == "torch":
                driver.library.set_num_threads(1)  # as DataLoader does, since PyTorch's OpenMP pool hangs after a fork
            assert load.results() == wanted
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
    assert load.results() == wanted


class MallocInfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in ["arena", "a", "b", "c", "mapped", "d", "e", "in_use", "f", "g"]]


def memory_in_use():
    """By malloc's count, which shows a few bytes a call, and by the system's, which shows other allocators too."""
    gc.collect()
    libc = ctypes.CDLL(None)
    libc.mallinfo2.restype = MallocInfo
    info = libc.mallinfo2()
    return np.array([info.in_use + info.mapped, process_bytes(resident=True)])


def process_bytes(resident):
    return int(Path("/proc/self/statm").read_text().split()[resident]) * resource.getpagesize()


def flat_memory(driver):
    load = workload(driver)

    def after(calls):
        for index in range(calls // load.calls_per_pass + 1):
            load.run() if index % 256 else load.results()  # reading them drains OneFlow's queue
        load.results()
        return memory_in_use()

    # A leak shows in every part of the run, unlike the rise and fall of OneFlow's pools.
    parts = 5
    after(CALLS // 20)
    heap, resident = np.diff([memory_in_use(), *(after(CALLS // parts) for _ in range(parts))], axis=0).T
    print(f"in each part the heap grew by {heap} bytes, and the process by {resident}", file=sys.stderr)
    # malloc's smallest block, of 32 bytes, lost by one of the 23 calls in a framework's pass, would be twice this.
    assert heap.min() < 16 * CALLS // parts // 23
    assert resident.sum() < 4 * MEGABYTE


@contextlib.contextmanager
def little_memory():
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (process_bytes(resident=False) + 16 * MEGABYTE, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def predictor_of(layer, x):
    """Its results come from memory that the adapter recycles."""
    import paddle

    with tempfile.TemporaryDirectory() as folder:
        paddle.jit.save(layer, f"{folder}/model", [paddle.static.InputSpec([None, x.shape[1]])])
        config = paddle.inference.Config(f"{folder}/model.json", f"{folder}/model.pdiparams")
        predictor = paddle.inference.create_predictor(config)
    predictor.run([x[:1]])
    return lambda: predictor.run([x])[0]


def large_allocations(driver):
    """Each asks for a block of over 64 MB, the most that malloc keeps in reserve."""
    ops, ones = driver.api, driver.from_numpy(np.ones((1, 2100, 4096, 2), np.float32), "float32")
    x = driver.leaf(ones.reshape([2100, -1]), True)
    y = ops.rmsnorm(x)
    labels = [driver.from_numpy(np.int32(values), "int32") for values in (np.ones((1, 4095)), [3], [2])]
    assert driver.to_numpy(y[-1, -1:]) > 0
    attempts = {
        "stock": lambda: x * x,
        "result": lambda: ops.softmax(x),
        "gradient": lambda: driver.grad([y], [x], [x.detach()])[0],
        "workspace": lambda: ops.loss_rnnt(ones, *labels, blank=0, reduction="none"),
    }
    if driver.framework == "paddle":
        attempts["inference"] = predictor_of(ops.nn.FuseSoftmax(), x.detach())
    return {name: lambda make=make: driver.to_numpy(make()[-1:]) for name, make in attempts.items()}


def out_of_memory(driver):
    load = workload(driver, large=True)
    wanted, attempts = load.results(), large_allocations(driver)
    with little_memory():
        with pytest.raises((RuntimeError, MemoryError), match="alloc") as usual:
            attempts.pop("stock")()
        for attempt in attempts.values():
            with pytest.raises(usual.type, match="alloc"):
                attempt()
    assert load.results() == wanted
    assert (attempts["result"]() == 1 / 8192).all()


def fatal_allocation(driver, name):
    attempt = large_allocations(driver)[name]
    ballast = [driver.library.ones(2100, 8192) for _ in range(4)]  # takes the blocks that the framework has kept
    assert all(driver.to_numpy(tensor[-1, -1:]) == 1 for tensor in ballast)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    print("so far so good", flush=True)
    with little_memory():
        attempt()


if __name__ == "__main__":
    framework, mode, trial, *arguments = sys.argv[1:]
    globals()[trial](drivers.make(drivers.Key(framework, mode, "cpu")), *arguments)
