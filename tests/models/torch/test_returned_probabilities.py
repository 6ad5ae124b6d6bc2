"""Models whose attention returns its probabilities, so that only its softmax is fused."""

import pytest
import torch
import transformers

import lightop.torch as ops
from tests.models.torch.family import Family, FamilyChecks, called_ops
from tests.models.torch.test_huggingface import (
    LAYERS,
    NO_DROPOUT,
    assert_checkpointing_draws_the_same_masks,
    maker,
    tokens,
)

SOFTMAX = frozenset({"scale_mask_softmax_dropout_eval"})


def logits(model, device):
    return model(**tokens(device, 24), use_cache=False).logits


MPNET = Family("mpnet", maker(transformers.MPNetForMaskedLM, **LAYERS, **NO_DROPOUT), logits, SOFTMAX, rate=0.05)
BLOOM = Family("bloom", maker(transformers.BloomForCausalLM, hidden_size=32, n_head=4), logits, SOFTMAX, rate=0.05)


@pytest.mark.parametrize("family", [MPNET, BLOOM], ids=str)
class TestFamilies(FamilyChecks):
    def test_the_probabilities_stay_under_left_padding(self, family, device):
        batch = {name: each.flip(1) for name, each in tokens(device, 24).items()}
        want, got = (model(**batch, output_attentions=True).attentions for model in family.pair(device))
        torch.testing.assert_close(got, want)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_dropout(device, reentrant):
    family = Family("bloom", lambda: BLOOM.make(attention_dropout=0.3), logits, SOFTMAX)
    model = family.pair(device)[1]
    assert "scale_mask_softmax_dropout" in called_ops(lambda: family.loss(model, device))
    assert_checkpointing_draws_the_same_masks(family, model, device, reentrant)


class Shifted(torch.nn.Module):
    def forward(self, x, shift, returns_weights):
        if returns_weights:
            return torch.softmax(x + shift, -1)
        return torch.softmax(x @ x.mT + shift, -1) @ x


@pytest.mark.parametrize("returns_weights", [False, True])
def test_a_scalar_from_the_cpu(device, returns_weights):
    inputs = torch.randn(2, 2, 64, 32, device=device, dtype=torch.bfloat16), torch.tensor(0.5), returns_weights
    torch.testing.assert_close(ops.optimize(Shifted())(*inputs), Shifted()(*inputs), rtol=0.02, atol=0.02)
