"""A call leaves its thread's CUDA context as it found it, and creates none on a card that it does not use."""

import ctypes
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from lightop._core import abi
from tests.drivers.c_driver import emulated_cards
from tests.ops import SPECS
from tests.ops.quant_gemm.cases import Product, dense_case
from tests.oracle.comparison import check

NONE = -1


class EmulatedContexts(ctypes.Structure):
    """See tests/emulator/runtime.cpp."""

    _fields_ = (("current", ctypes.c_int), ("created", ctypes.c_int))


def bits(*cards):
    return sum(1 << card for card in set(cards) - {NONE})


@pytest.mark.emulated_cuda
@pytest.mark.parametrize("before", [NONE, 0, 1])
def test_a_call_on_any_card(gpu_c_abi, before):
    contexts = EmulatedContexts.in_dll(abi.library(), "lightop_emulated_contexts")
    contexts.current, contexts.created = before, bits(before)
    # The second finds the runtime still naming the card of the first, though no context of it is current.
    for _ in range(2):
        check(gpu_c_abi, SPECS["layernorm"].case((2, 8)))
        assert contexts.current == before
        assert contexts.created == bits(before, emulated_cards().index(gpu_c_abi.mode))


@pytest.mark.cuda
def test_a_thread_without_a_context_can_describe_tensors_and_is_left_with_none(gpu_c_abi, monkeypatch):
    core, driver, left = abi.library(), ctypes.CDLL("libcuda.so.1"), []
    run = core.lightop_run

    def run_and_look(*arguments):
        status, context = run(*arguments), ctypes.c_void_p()
        assert driver.cuCtxGetCurrent(ctypes.byref(context)) == 0
        left.append(context.value)
        return status

    def run_on_a_new_thread(*arguments):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(run_and_look, *arguments).result()

    monkeypatch.setattr(core, "lightop_run", run_on_a_new_thread)
    check(gpu_c_abi, dense_case(Product(256, 512, 256)))
    assert left == [None]


ASK_ABOUT_THE_LAST_CARD = """
import ctypes, sys
ctypes.CDLL(sys.argv[1]).lightop_check_cuda_device(63)
flags, is_active = ctypes.c_uint(), ctypes.c_int()
status = ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxGetState(0, ctypes.byref(flags), ctypes.byref(is_active))
print(status, is_active.value)
"""


@pytest.mark.cuda
@pytest.mark.nvidia
def test_turning_to_another_card_creates_no_context_on_the_first(gpu_c_abi):
    command = [sys.executable, "-c", ASK_ABOUT_THE_LAST_CARD, abi.LIBRARY_PATH]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.split() == ["0", "0"]
