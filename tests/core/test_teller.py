import pytest

from lightop import teller
from lightop._core import abi


@pytest.mark.parametrize("ask", [teller.layernorm, teller.rmsnorm])
def test_it_accepts_what_runs(ask):
    for shape in [(8,), (None, -1, 768), (0, 1_000_000)]:
        assert ask(shape, dtype="bfloat16", device="cpu") == (True, True, "a fused kernel covers it")


def test_a_layer_norm_of_many_short_rows_does_not_pay_on_the_cpu():
    def verdict(*shape):
        return teller.layernorm(shape, dtype="float32", device="cpu")[:2]

    assert verdict(None, 32) == verdict(4096, 32) == (True, False)
    assert verdict(None, 64) == verdict(4, 32) == verdict(None, None) == (True, True)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"dtype": "torch.float64"}, "got float64"),
        ({"dtype": "float8_e4m3fn"}, "got float8_e4m3fn"),
        ({"dtype": "complex32"}, "got an unsupported dtype"),
        ({"x_shape": ()}, "x must have shape"),
        ({"eps": -1.0}, "eps must be"),
        ({"device": "mps"}, "CPU and CUDA devices only"),
    ],
)
def test_it_declines_with_a_reason(change, reason):
    verdict = teller.layernorm(**{"x_shape": (2, 8), "dtype": "float32", "device": "cpu"} | change)
    assert (verdict.supported, verdict.profitable) == (False, False)
    assert reason in verdict.reason


@pytest.mark.parametrize("device", ["cuda", "cuda:1", "gpu", "Place(gpu:0)"])
def test_it_declines_a_back_end_that_was_not_built(device):
    built = bool(abi.library().lightop_cuda_archs())
    verdict = teller.rmsnorm((2, 8), dtype="float16", device=device)
    assert verdict.supported == built
    assert ("LIGHTOP_CUDA_ARCHS" in verdict.reason) != built
