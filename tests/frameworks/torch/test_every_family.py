"""Every family past 2^31 elements, on a side stream, in a graph and out of memory. The CPU runs the first small."""

import contextlib
from dataclasses import replace

import pytest
import torch

import lightop.torch as ops
from tests import drivers
from tests.frameworks.torch.periodic import PERIOD
from tests.frameworks.torch.periodic_calls import CALLS
from tests.ops import SPECS
from tests.oracle.comparison import Result, assert_matches, expected

ELEMENTS = {"cpu": 2**17, "cuda": 2**31}


@pytest.fixture(params=CALLS)
def call(request):
    torch.manual_seed(0)
    # Each test's tensors have another size, so cached blocks would only pile up.
    torch.cuda.empty_cache()
    return CALLS[request.param]()


def test_a_large_batch_is_right_throughout(device, call):
    repeats = call.repeats_past(ELEMENTS[device])
    call.check(call.step(*call.arguments(device, repeats)), repeats)


@pytest.mark.parametrize(
    ("spec", "form"),
    [(s, form) for s in SPECS.values() if s.split_axes for form in s.forms if not s.case(**form).updated],
    ids=str,
)
def test_the_last_samples_of_a_large_batch_are_as_on_their_own(device, spec, form):
    options = form | ({"p": 0.0} if spec.mask_probe else {})
    case = spec.case_like((PERIOD, 64, 256), "bfloat16", without=spec.broadcasting, **options)
    driver, main = drivers.make(drivers.Key("torch", "eager", device)), case.tensors[case.main]
    repeats = ELEMENTS[device] // main.values.size + 2
    torch.cuda.empty_cache()

    def has_samples(tensor):
        return tensor.ndim == 3 or tensor.shape == (PERIOD, 256)

    def repeated(array):
        tensor = driver.tensor(array)
        return tensor.repeat(repeats, *[1] * (tensor.ndim - 1)) if has_samples(tensor) else tensor

    tensors = {name: repeated(array) for name, array in case.tensors.items()}
    wanted = [name for name in case.wanted if has_samples(tensors[name])]
    leaves = [tensors[name].requires_grad_() for name in wanted]
    outputs = spec.function(ops)(**tensors, **case.options)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    grads = torch.autograd.grad(outputs, leaves, list(map(repeated, case.grads))) if leaves else ()
    last = [driver.array(tensor[-PERIOD:]) for tensor in (*outputs, *grads)]
    result = Result(last[: len(outputs)], dict(zip(wanted, last[len(outputs) :], strict=True)))
    assert_matches(result, expected(replace(case, wanted=tuple(wanted)), device=device))


@pytest.mark.cuda
def test_a_side_stream_sees_earlier_work_and_a_replay_sees_new_values(device, call):
    repeats = 5
    with torch.cuda.stream(torch.cuda.Stream()):
        inputs, incoming = call.arguments(device, repeats)
        first, values = inputs[0].detach(), inputs[0].detach().clone()
        first.zero_()
        call.step(inputs, incoming)  # loading a kernel waits for the device, which would hide a race
        torch.cuda.synchronize()
        torch.cuda._sleep(40_000_000)
        first.copy_(values)
        call.check(call.step(inputs, incoming), repeats)

        first.zero_()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            results = call.step(inputs, incoming)
        graph.replay()
        first.copy_(values)
        graph.replay()
        call.check(results, repeats)


@contextlib.contextmanager
def no_more_memory():
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1e-6)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.cuda
def test_no_memory_for_a_result_is_the_usual_error_and_leaves_the_op_usable(device, call):
    repeats = call.repeats_past(2**26)
    arguments = call.arguments(device, repeats)
    with no_more_memory(), pytest.raises(torch.OutOfMemoryError):
        call.step(*arguments)
    call.check(call.step(*arguments), repeats)


@pytest.mark.cuda
def test_no_memory_for_the_workspace_is_the_usual_error_and_leaves_the_op_usable(device):
    """Without a gradient the results are a few kilobytes, and the lattices are in the workspace."""
    torch.cuda.empty_cache()
    samples, frames, labels = 2048, 128, 63
    logits = torch.zeros(samples, frames, labels + 1, 2, device=device)
    targets = torch.ones(samples, labels, dtype=torch.int32, device=device)
    lengths = [torch.full((samples,), length, device=device) for length in (frames, labels)]
    alone = ops.loss_rnnt(logits[:1], targets[:1], *(each[:1] for each in lengths), blank=0)
    with no_more_memory(), pytest.raises(torch.OutOfMemoryError):
        ops.loss_rnnt(logits, targets, *lengths, blank=0)
    torch.testing.assert_close(ops.loss_rnnt(logits, targets, *lengths, blank=0, reduction="none")[-1], alone)
