"""A language model's own loss under DDP and FSDP2, with accumulation and checkpointing, against one stock process."""

import contextlib
import copy
import functools
import itertools
from unittest import mock

import torch
import transformers
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import lightop.torch as ops
from lightop._ops.cross_entropy import patterns

VOCABULARY = 300


def data_parallel(model, mesh):
    return DistributedDataParallel(model, process_group=mesh.get_group())


def sharded(model, mesh):
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def with_its_head_apart(model, mesh):
    """The head's weight is then whole only while it is called."""
    fully_shard(model.lm_head, mesh=mesh)
    return sharded(model, mesh)


def train(model, device, ranks=1, rank=0):
    """The gradients of two steps of two batches each, and whether there were logits."""
    generator, seen = torch.Generator().manual_seed(1), []
    optimiser = torch.optim.SGD(model.parameters(), lr=0.5, foreach=False)
    for _ in range(2):
        batches = torch.randint(VOCABULARY, (2, 4, 90), generator=generator).to(device)
        labels = batches.masked_fill(batches < 40, -100)
        count = (labels[..., 1:] != -100).sum()
        optimiser.zero_grad()
        for index in range(2):
            ids, own_labels = (each[index].chunk(ranks)[rank] for each in (batches, labels))
            with model.no_sync() if index == 0 and hasattr(model, "no_sync") else contextlib.nullcontext():
                output = model(ids, labels=own_labels, num_items_in_batch=count)
                (output.loss * ranks).backward()
        optimiser.step()
        gradients = [p.grad.full_tensor() if isinstance(p.grad, DTensor) else p.grad for p in model.parameters()]
        seen.append(torch.cat([gradient.flatten() for gradient in gradients]))
    return seen, output.logits is not None


def check_training(mesh):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    for wrap, (keep_logits, budget) in itertools.product(
        (data_parallel, sharded, with_its_head_apart), [(True, 0), (False, 200_000), (False, 20_000)]
    ):
        torch.manual_seed(0)
        is_tied = wrap is not with_its_head_apart
        config = transformers.LlamaConfig(vocab_size=VOCABULARY, tie_word_embeddings=is_tied, use_cache=False, **sizes)
        stock = transformers.LlamaForCausalLM(config).to(mesh.device_type)
        stock.gradient_checkpointing_enable({"use_reentrant": False})
        model = wrap(ops.optimize(copy.deepcopy(stock), keep_logits=keep_logits), mesh)
        # So small a head would else be one chunk. These budgets take it by tokens, and by classes.
        in_chunks = functools.partial(ops.linear_cross_entropy, max_extra_bytes=budget)
        with mock.patch.object(patterns, "linear_cross_entropy", in_chunks):
            got, has_logits = train(model, mesh.device_type, mesh.size(), mesh.get_local_rank())
        assert has_logits == (keep_logits or not is_tied), wrap
        for own, wanted in zip(got, train(stock, mesh.device_type)[0], strict=True):
            torch.testing.assert_close(own, wanted, rtol=0, atol=2e-5 * wanted.abs().max().item())
