"""Random valid and invalid calls of every op, through the C ABI. `make fuzz` runs many more, under sanitizers."""

import random

import pytest

from lightop._core import abi
from lightop._ops import OPS
from tests.stress.heap_call import HeapCall
from tests.stress.random_calls import Drawer, spoil

pytestmark = [pytest.mark.cpu, pytest.mark.parametrize("op", OPS.values(), ids=OPS)]
REFUSALS = (1, 2, 3)  # any status but the system's failure


@abi.PARALLEL_FOR
def backwards(_pool, count, task, closure):
    for index in reversed(range(count)):
        task(closure, index)


@pytest.fixture
def repeat(request, c_abi, op):
    """Calls attempt(call) until enough have returned True. Spoilt calls may all be refused."""

    def until_enough(attempt, huge=False, spoilt=False):
        wanted, seed = map(request.config.getoption, ("random_calls", "random_seed"))
        done = 0
        for index in range(100 * wanted if spoilt else 500 * wanted + 5000):
            rng = random.Random(f"{request.node.name} {seed} {index}")
            if not (drawn := Drawer(rng, op, huge).draw()):
                continue
            for _ in range(rng.choice([1, 1, 2]) * spoilt):
                spoil(rng, drawn)
            call = HeapCall(rng, drawn, c_abi.context())
            try:
                done += attempt(call)
            except AssertionError as error:
                raise AssertionError(f"{drawn.inputs}, {drawn.attrs}: {call.error()}") from error
            call.free()
            if done == wanted:
                return
        assert spoilt, f"only {done} calls were valid. Give the op's Spec likely_attributes or meet_checks"

    return until_enough


def is_accepted(call):
    verdicts = [call.tell(device) for device in (0, 1)]
    if status := call.infer():
        assert status in REFUSALS
        assert call.error().startswith(f"lightop.{call.op.name}: ")
        assert not any(verdict.supported for verdict in verdicts)
        assert call.size_workspace() in REFUSALS
        assert call.run() in REFUSALS
        return False
    if call.rng.random() < 0.15:
        call.shard()
    status = call.size_workspace()
    assert status in (0, *REFUSALS)
    return status == 0


def assert_runs(call):
    """Twice, so that a result shows if it is left unwritten, or depends on what memory held or on the tasks' order."""
    call.give_memory()
    results = []
    for poison in (0xFF, 0x01):
        call.fill(poison)
        before = call.memory()
        assert call.run() == 0
        results.append(call.memory())
        call.context.parallel_for = backwards
    kept = {tensor.name for tensor in call.op.inputs if not tensor.mutable}
    assert [name for name, held in before.items() if name in kept and results[1][name] != held] == []
    assert [name for name, held in results[0].items() if results[1][name] != held] == []


def sizes_and_runs_if_small(call):
    if not is_accepted(call):
        return False
    if call.is_small():
        assert_runs(call)
    return True


def test_valid_calls(repeat):
    repeat(lambda call: sizes_and_runs_if_small(call) and call.is_small())


def test_huge_extents(repeat):
    """Most can only be sized. An empty tensor may have them too, and then runs."""
    repeat(sizes_and_runs_if_small, huge=True)


def test_wrong_shapes_dtypes_and_attributes(repeat):
    repeat(sizes_and_runs_if_small, spoilt=True)


def test_a_malformed_call_is_refused_and_writes_nothing(repeat):
    def attempt(call):
        if not (is_accepted(call) and call.is_small()):
            return False
        call.give_memory()
        call.fill(0xFF)
        before, change = call.memory(), call.malform()
        call.tell(0)
        assert call.run() in REFUSALS, change
        assert call.memory() == before, change
        return True

    repeat(attempt)
