"""A light step of each family, for tests that repeat one many times. A step returns its results, or is refused."""

import contextlib
import random
import threading

import numpy as np
import pytest

from lightop._ops import OPS
from tests.ops.quant_gemm.checkpoints import Experts
from tests.stress.heap_call import HeapCall
from tests.stress.random_calls import Drawer

# paddle.grad keeps its state in one global object, so two threads in it crash, with Paddle's own ops too.
GRADIENT_LOCKS = {"paddle": threading.Lock()}
MOST_DRAWS = 5000


class CWorkload:
    """One valid call of each op, and one that is refused."""

    def __init__(self, driver, seed=0, large=False):
        self.calls = [self.draw(driver, op, seed, large) for op in OPS.values()]
        self.refused = self.draw(driver, list(OPS.values())[seed], seed, large)
        self.refused.call.num_inputs = 0
        self.calls_per_pass = len(self.calls) + 1

    @staticmethod
    def draw(driver, op, seed, large):
        rng = random.Random(seed)
        elements = 2**15 if large else 2**11  # the smallest packed 8-bit weight has 16 rows of 128
        for _ in range(MOST_DRAWS):
            if drawn := Drawer(rng, op).draw():
                call = HeapCall(rng, drawn, driver.context())
                if call.infer() == 0 and call.size_workspace() == 0 and call.is_small(elements):
                    call.give_memory()
                    call.fill(0)
                    return call
                call.free()
        raise AssertionError(f"no small call of {op.name} was valid. Give its Spec likely_attributes or meet_checks")

    def run(self):
        assert self.refused.run() != 0
        for call in self.calls:
            assert call.run() == 0
        assert self.refused.error().startswith(f"lightop.{self.refused.op.name}: "), "another thread's error"

    def results(self):
        for call in self.calls:
            call.fill(0)
        self.run()
        return [call.memory() for call in self.calls]


class FrameworkWorkload:
    """Forward and backward, and two calls that are refused. A large one is split among the framework's threads."""

    def __init__(self, driver, seed=0, large=False):
        self.driver, self.steps = driver, []
        ops, rng, n = driver.api, np.random.default_rng(seed), 600 if large else 2

        def floats(*shape):
            return driver.from_numpy(rng.standard_normal(shape, np.float32), "float32")

        def integers(high, *shape, low=0, dtype="int32"):
            return driver.from_numpy(rng.integers(low, high, shape).astype(dtype), dtype)

        def trained(function, *shapes):
            leaves = [driver.leaf(floats(*shape), True) for shape in shapes]
            self.steps.append((function, leaves, floats(*function(*leaves).shape)))

        dropout = {"p": 0.25, "seed": seed}
        labels = integers(8, n, 2, low=1), integers(7, n, low=4), integers(3, n)
        trained(lambda *tensors: ops.ln_add_dropout(*tensors, **dropout), (n, 256), (n, 256), (256,))
        trained(ops.bias_gelu, (n, 256), (256,))
        trained(lambda x: ops.scale_mask_softmax_dropout(x, causal=True, **dropout), (n, 8, 32))
        trained(lambda x, weight: ops.gn_silu(x, 2, weight), (n, 4, 8, 8), (4,))
        trained(lambda x: ops.bn_relu(x, None, None, training=True), (n, 4, 8, 8))
        trained(lambda x: ops.loss_ctc(x, *labels, reduction="none"), (6, n, 8))
        trained(lambda x: ops.loss_rnnt(x, *labels, blank=0, reduction="none"), (n, 6, 3, 8))
        trained(lambda x: ops.permute(x, (2, 0, 1)), (n, 8, 32))
        trained(lambda *qkv: ops.attention(*qkv, layout="BSHD", **dropout), *[(n, 4, 2, 8)] * 3)
        self.calls_per_pass = 2 * len(self.steps) + 5

        image, filters, rows = floats(n, 4, 4, 8), floats(8, 8, 3, 3), floats(n, 64)
        a, b = integers(100, n, 64, dtype="int8"), integers(100, 64, 16, dtype="int8")
        experts, ids = Experts.random((2, 16, 64)).packed(driver), integers(2, n, 1)
        self.steps += [
            (lambda: ops.conv2d_bias_act(image, filters, act="relu", data_format="NHWC"), [], None),
            (lambda: ops.gemm_w8a8(a, b, 0.5, 2.0, out_dtype=driver.library.float32), [], None),
            (lambda: ops.moe_gemm_w4a16(rows, experts, ids), [], None),
        ]
        self.refusals = [(ValueError, lambda: ops.softmax(rows, 2)), (TypeError, lambda: ops.layernorm(a))]

    def run(self):
        for error, refused in self.refusals:
            with pytest.raises(error, match="lightop"):
                refused()
        results = []
        for function, leaves, incoming in self.steps:
            y = function(*leaves)
            with GRADIENT_LOCKS.get(self.driver.framework, contextlib.nullcontext()):
                results += [y, *(self.driver.grad([y], leaves, [incoming]) if leaves else ())]
        return results

    def results(self):
        return [self.driver.to_numpy(tensor).tobytes() for tensor in self.run()]


def workload(driver, **options):
    return (CWorkload if driver.framework == "c" else FrameworkWorkload)(driver, **options)
