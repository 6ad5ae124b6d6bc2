"""Optimised models under DDP, FSDP2 and tensor parallelism. Training must go as the stock model's in one process."""

import copy

import diffusers
import torch
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel

import lightop.torch as ops
from lightop._fuse.kit import stock_class

BATCH, LENGTH, WIDTH, VOCABULARY = 4, 6, 16, 20
SIZES = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": 24, "num_attention_heads": 4}


class Block(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm, self.up, self.down = norm(WIDTH), nn.Linear(WIDTH, 24), nn.Linear(24, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.Sequential(Block(nn.LayerNorm), Block(nn.RMSNorm))
        self.head = nn.Linear(WIDTH, WIDTH)

    def forward(self, input_ids):
        return (self.head(self.layers(self.embedding(input_ids))),)


def blocks():
    sequence = Shard(1)
    return Blocks(), {
        "embedding": RowwiseParallel(input_layouts=Replicate(), output_layouts=sequence),
        "layers.*.norm": SequenceParallel(),
        "layers.*.up": ColwiseParallel(input_layouts=sequence),
        "layers.*.down": RowwiseParallel(output_layouts=sequence),
        "head": ColwiseParallel(input_layouts=sequence, output_layouts=Replicate()),
    }


def llama():
    config = transformers.LlamaConfig(**SIZES, num_hidden_layers=2, num_key_value_heads=2, use_cache=False)
    # The residual stream is whole, and the norms before the MLPs work on parts of the sequence.
    plan = {
        "layers.*.post_attention_layernorm": [
            PrepareModuleInput(input_layouts=Replicate(), desired_input_layouts=Shard(1)),
            SequenceParallel(),
        ]
    }
    plan |= {f"layers.*.self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
    plan |= {
        f"layers.*.mlp.{name}_proj": ColwiseParallel(input_layouts=Shard(1), use_local_output=False)
        for name in ("gate", "up")
    }
    plan |= {f"layers.*.{name}_proj": RowwiseParallel() for name in ("self_attn.o", "mlp.down")}
    return transformers.LlamaModel(config), plan


def bert():
    config = transformers.BertConfig(
        **SIZES, num_hidden_layers=2, hidden_dropout_prob=0, attention_probs_dropout_prob=0
    )
    columns = "attention.self.query", "attention.self.key", "attention.self.value", "intermediate.dense"
    plan = {f"encoder.layer.*.{name}": ColwiseParallel() for name in columns}
    plan |= {f"encoder.layer.*.{name}": RowwiseParallel() for name in ("attention.output.dense", "output.dense")}
    return transformers.BertModel(config, add_pooling_layer=False), plan


def gpt2():
    """PyTorch's styles do not take its Conv1D layers, so it has no plan."""
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0)
    config = transformers.GPT2Config(vocab_size=VOCABULARY, n_embd=WIDTH, n_layer=2, n_head=4, use_cache=False, **rates)
    return transformers.GPT2Model(config), None


def t5():
    config = transformers.T5Config(
        vocab_size=VOCABULARY, d_model=WIDTH, d_kv=4, d_ff=24, num_layers=2, num_heads=4, dropout_rate=0
    )
    feed_forward = "encoder.block.*.layer.1.DenseReluDense"
    plan = {f"{feed_forward}.wi": ColwiseParallel(), f"{feed_forward}.wo": RowwiseParallel()}
    attention = "encoder.block.*.layer.0.SelfAttention"
    plan |= {f"{attention}.{name}": ColwiseParallel() for name in "qkv"} | {f"{attention}.o": RowwiseParallel()}
    plan["encoder.block.0.layer.0.SelfAttention.relative_attention_bias"] = ColwiseParallel()
    return transformers.T5EncoderModel(config), plan


def data_parallel(model, mesh, plan):
    return DistributedDataParallel(model, process_group=mesh.get_group())


def sharded(model, mesh, plan, **options):
    for layer in list(model.modules()):
        if type(layer).__name__.endswith(("Block", "Layer")):
            fully_shard(layer, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def finely_sharded(model, mesh, plan):
    """A fused block must then call its parts, because their weights are whole only while they run."""
    for layer in list(model.modules()):
        if hasattr(layer, "weight") and len(layer.weight) != VOCABULARY:  # T5 ties its embeddings
            fully_shard(layer, mesh=mesh)
    return sharded(model, mesh, plan)


def tensor_parallel(model, mesh, plan):
    for path, styles in plan.items():
        for style in styles if isinstance(styles, list) else [styles]:
            parallelize_module(model, mesh, {path: style})
    return model


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def train(model, data_mesh=None):
    """The first step's result and gradients, and a second's after an update. `data_mesh` shares the batch out."""
    generator, seen = torch.Generator().manual_seed(1), []
    ranks, rank = (data_mesh.size(), data_mesh.get_local_rank()) if data_mesh else (1, 0)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    for _ in range(2):
        ids = torch.randint(VOCABULARY, (BATCH, LENGTH), generator=generator)
        target = torch.randn(BATCH, LENGTH, WIDTH, generator=generator)
        optimiser.zero_grad()
        y = model(ids.chunk(ranks)[rank])[0].float()
        ((y - target.chunk(ranks)[rank]) ** 2).mean().backward()
        optimiser.step()
        y = DTensor.from_local(y.detach(), data_mesh, [Shard(0)]) if data_mesh else y.detach()
        seen += [whole(y), torch.cat([whole(parameter.grad).flatten() for parameter in model.parameters()])]
    return seen


def is_fused(cls):
    """A recognised class keeps the names of the stock one."""
    return cls.__module__.startswith("lightop") or stock_class(cls) is not cls


def uses_lightop(model):
    return any(map(is_fused, type(model).__mro__)) or any(map(uses_lightop, model.children()))


def optimised_and_wrapped(stock, wrap):
    """In both orders."""
    optimised = ops.optimize(copy.deepcopy(stock))
    assert uses_lightop(optimised)
    return wrap(optimised), ops.optimize(wrap(copy.deepcopy(stock)))


def check_training(make, wrap, mesh, data_mesh):
    torch.manual_seed(0)
    stock, plan = make()
    wanted = train(copy.deepcopy(stock))
    for model in optimised_and_wrapped(stock, lambda model: wrap(model, mesh, plan)):
        for got, own in zip(train(model, data_mesh), wanted, strict=True):
            margin = 1e-5 * own.abs().max().item()
            torch.testing.assert_close(got, own, rtol=0, atol=margin, msg=lambda text: f"{make}, {wrap}: {text}")


def check_mixed_precision(make, mesh, alone):
    """Against a mesh of this rank `alone`, since FSDP's own nodes change the order of the 16-bit sums."""
    torch.manual_seed(0)
    stock, plan = make()
    ids, incoming = torch.randint(VOCABULARY, (2, BATCH, LENGTH)), torch.randn(BATCH, LENGTH, WIDTH).bfloat16()

    def outcomes(mesh, batches):
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
        for model in optimised_and_wrapped(stock, lambda model: sharded(model, mesh, plan, mp_policy=policy)):
            for batch in batches:
                y = model(batch)[0]
                y.backward(incoming)
            assert y.dtype == torch.bfloat16
            yield y, [parameter.grad.full_tensor() / len(batches) for parameter in model.parameters()]

    own, other = ids.roll(mesh.get_local_rank(), 0)
    torch.testing.assert_close(list(outcomes(mesh, [own])), list(outcomes(alone, [other, own])))


def check_no_more_collectives_than_stock(make, mesh):
    def count(prepare):
        model, plan = make()
        model = tensor_parallel(prepare(model), mesh, plan)
        with torch.profiler.profile() as profile:  # CommDebugMode fails on these models' hooks
            model(torch.zeros(BATCH, LENGTH, dtype=torch.int64))[0].sum().backward()
        return sum(event.name.startswith("gloo:") for event in profile.events())

    assert 0 < count(ops.optimize) <= count(lambda model: model)


def check_batch_norm_under_ddp(mesh):
    """Each rank normalises by its own statistics and is then sent the first's, as with the stock layer."""
    x, states = torch.randn(3, 2, 4, 3, 5, 5)[:, mesh.get_local_rank()], []
    for layers in ([nn.BatchNorm2d(3), nn.ReLU()], [ops.nn.FuseBatchNormRelu2d(3)]):
        model = data_parallel(nn.Sequential(*layers), mesh, None)
        for batch in x:
            (model(batch) ** 2).mean().backward()
        states.append([*model.buffers(), *(parameter.grad for parameter in model.parameters())])
    torch.testing.assert_close(*states)


def check_sharded_blocks_are_fused(mesh):
    model = ops.optimize(sharded(llama()[0], mesh, None))
    assert type(model.layers[0]).__name__ == "FSDPLlamaDecoderLayer"
    assert is_fused(type(model.layers[0]).__bases__[1])


def check_a_sharded_unet(mesh):
    torch.manual_seed(0)
    blocks = {"down_block_types": ("DownBlock2D",) * 2, "up_block_types": ("UpBlock2D",) * 2, "layers_per_block": 1}
    stock = diffusers.UNet2DModel(**blocks, block_out_channels=(8, 8), norm_num_groups=2)
    sharded_first = ops.optimize(fully_shard(copy.deepcopy(stock), mesh=mesh))
    fused_first, x = fully_shard(ops.optimize(copy.deepcopy(stock)), mesh=mesh), torch.randn(2, 3, 4, 4)
    stock(x, 10).sample.square().mean().backward()
    for model in (sharded_first, fused_first):
        assert uses_lightop(model.conv_in)
        model(x.chunk(2)[mesh.get_local_rank()], 10).sample.square().mean().backward()
        torch.testing.assert_close([whole(p.grad) for p in model.parameters()], [p.grad for p in stock.parameters()])


def on_a_line(mesh):
    check_sharded_blocks_are_fused(mesh)
    check_a_sharded_unet(mesh)
    alone = init_device_mesh("cpu", (2, 1), mesh_dim_names=("all", "alone"))["alone"]
    for make in (blocks, llama, bert, gpt2, t5):
        for wrap in (data_parallel, sharded, finely_sharded):
            check_training(make, wrap, mesh, mesh)
        check_mixed_precision(make, mesh, alone)
    for make in (blocks, llama, bert, t5):
        check_training(make, tensor_parallel, mesh, None)
        check_no_more_collectives_than_stock(make, mesh)
    check_batch_norm_under_ddp(mesh)


def on_a_grid(mesh):
    def both(model, mesh, plan):
        return sharded(tensor_parallel(model, mesh["tensor"], plan), mesh["data"], plan)

    check_training(blocks, both, mesh, mesh["data"])
