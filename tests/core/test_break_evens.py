"""The sizes from which rewrites pay, as each family's teller gives them."""

import pytest

from lightop._core.break_evens import ALWAYS, NEVER, break_even, break_evens
from lightop._fuse.kit import BREAK_EVENS

EVERYWHERE = ((ALWAYS, ALWAYS), (ALWAYS, ALWAYS))


@pytest.mark.parametrize(
    ("name", "evaluation", "training"),
    [
        ("dropout", NEVER, 2**15),
        ("row_norm", NEVER, 2**16),
        ("gelu", NEVER, 2**18),
        ("group_norm", 2**18, 2**16),
        ("batch_norm", 2**20, 2**20),
        ("attention", 2**16, 2**16),
    ],
)
def test_on_paddle_only_float32_on_the_cpu_has_a_call_to_repay(name, evaluation, training):
    assert break_evens(name, "paddle") == ((evaluation, ALWAYS), (training, ALWAYS))
    assert break_evens(name, "paddle", dtype="bfloat16") == EVERYWHERE


def test_a_paddle_program_keeps_the_batch_norm_that_the_predictor_folds():
    assert break_evens("batch_norm", "paddle", dtype="float16", recorded=True) == ((NEVER, NEVER), (ALWAYS, ALWAYS))


def test_on_oneflow_only_a_small_batch_norm_and_a_gpus_lone_activation_do_not_pay():
    limited = {name: sizes for name in BREAK_EVENS if (sizes := break_evens(name, "oneflow")) != EVERYWHERE}
    assert limited == {"batch_norm": ((2**17, ALWAYS), (2**17, ALWAYS)), "lone_activation": ((ALWAYS, NEVER),) * 2}


def test_on_a_gpu_a_lone_activation_pays_in_16_bits():
    assert break_evens("lone_activation", "torch", dtype="bfloat16") == ((ALWAYS, 2**23),) * 2


def test_rewrites_of_pytorchs_own_operators():
    assert break_evens("joined_projections", "torch") == ((NEVER, NEVER), (4, ALWAYS))
    assert break_evens("contiguous_images", "torch") == ((NEVER, NEVER), (129, NEVER))
    assert break_even("contiguous_images", "torch", "meta", training=True) == NEVER


def test_a_name_that_no_family_has_is_an_error():
    with pytest.raises(KeyError, match="named 'layer_norm'"):
        break_even("layer_norm", "paddle", "cpu")
