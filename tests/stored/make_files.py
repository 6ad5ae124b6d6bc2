"""Stores what users keep, with the installed lightop, in the folder of its version: make_files.py FRAMEWORK.

Run it once for each release. Each file is compressed, and holds its inputs and the results that the release gave.
"""

import importlib
import io
import lzma
import pickle
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np

import lightop

FOLDER = Path(__file__).parent / lightop.__version__
PERIOD = 97  # of the weights, so that they compress


def periodic(shape, seed=0):
    cycle = np.random.default_rng(seed).normal(size=PERIOD).astype(np.float32)
    return np.resize(cycle, tuple(shape))


def store(name, data):
    (FOLDER / f"{name}.xz").write_bytes(lzma.compress(data))


def quantised(tensor, ops):
    """Layers and packed experts, with a layer's arguments."""
    rng = np.random.default_rng(0)

    def experts(outs, ins):
        codes, scales = rng.integers(-8, 8, (2, outs, ins), np.int8), rng.random((2, outs, ins // 32), np.float32) / 16
        return ops.pack_experts(tensor(codes), tensor(scales), bits=4, group_size=32)

    x, ids, weights = tensor(periodic((3, 64))), tensor(np.array([[0, 1], [1, -1], [1, 0]])), tensor(periodic((3, 2)))
    w1, w2 = experts(128, 64), experts(64, 64)
    return w2, {
        "MoEGemm": (ops.nn.MoEGemm(w2), (x, ids)),
        "FusedExperts": (ops.nn.FusedExperts(w1, w2), (x, weights, ids)),
    }


def torch_models():
    import diffusers
    import timm.models as tm
    import torch
    import torchvision.models.resnet as tv
    import transformers as hf
    from torch import nn

    def x(*shape):
        return torch.from_numpy(periodic(shape, 1))

    ids = torch.arange(2, 14).view(2, 6)
    sizes = {
        "vocab_size": 20,
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    yield "bert", hf.BertModel(hf.BertConfig(**sizes)), (ids,)
    config = hf.GPT2Config(vocab_size=20, n_embd=16, n_layer=1, n_head=2, n_positions=8, bos_token_id=0, eos_token_id=0)
    yield "gpt2", hf.GPT2Model(config), (ids,)
    for name in ("Llama", "Mistral", "Qwen2", "Qwen3"):
        config = getattr(hf, f"{name}Config")(**sizes, num_key_value_heads=1, head_dim=8)
        yield name, getattr(hf, f"{name}Model")(config), (ids,)
    sizes = {"vocab_size": 20, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "feed_forward_proj": "gated-gelu"}
    for name in ("T5", "MT5"):
        config = getattr(hf, f"{name}Config")(**sizes)
        yield name, getattr(hf, f"{name}EncoderModel")(config), (ids,)

    for block in (tm.resnet.BasicBlock, tm.resnet.Bottleneck):
        yield f"timm {block.__name__}", tm.ResNet(block, (1, 1, 1, 1), 4, channels=(16,) * 4), (x(2, 3, 32, 32),)
    swin = tm.SwinTransformer(16, 2, num_classes=4, embed_dim=8, depths=(2, 1), num_heads=(2, 2), window_size=4)
    yield "swin", swin, (x(2, 3, 16, 16),)
    resnet = tv.ResNet(tv.BasicBlock, (1, 1, 1, 1))
    resnet.layer2, resnet.layer3, resnet.layer4, resnet.fc = tv.Bottleneck(64, 16), *(nn.Identity() for _ in range(3))
    yield "torchvision", resnet, (x(2, 3, 16, 16),)

    unet = diffusers.UNet2DConditionModel(
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        block_out_channels=(8, 8),
        layers_per_block=1,
        norm_num_groups=2,
        cross_attention_dim=12,
        attention_head_dim=2,
    )
    yield "unet", unet, (x(2, 4, 4, 4), 10, x(2, 3, 12))
    yield "vae", diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=2), (x(2, 3, 4, 4),)
    video = diffusers.UNetSpatioTemporalConditionModel(
        down_block_types=("CrossAttnDownBlockSpatioTemporal",),
        up_block_types=("UpBlockSpatioTemporal",),
        block_out_channels=(64,),
        layers_per_block=1,
        cross_attention_dim=12,
        num_attention_heads=2,
        addition_time_embed_dim=4,
        projection_class_embeddings_input_dim=12,
    )
    yield "video", video, (x(1, 3, 8, 4, 2), 10, x(1, 2, 12), x(1, 3))

    yield "transformer", nn.Transformer(16, 2, 1, 1, 24, batch_first=True), (x(2, 5, 16), x(2, 3, 16))
    norms = nn.BatchNorm3d(4), nn.ReLU(), nn.Flatten(3), nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.Flatten(2)
    yield "norms", nn.Sequential(*norms, nn.BatchNorm1d(4), nn.LayerNorm(8), nn.RMSNorm(8)), (x(2, 4, 2, 2, 2),)


def first_tensor(result):
    return result if hasattr(result, "shape") else result[0]


def make_torch(torch, ops):
    def saved(save, value):
        save(value, file := io.BytesIO())
        return file.getvalue()

    models = {}
    for name, model, inputs in torch_models():
        for seed, parameter in enumerate(model.parameters()):
            values = torch.from_numpy(periodic(parameter.shape, seed))
            parameter.data = 1 + values / 4 if parameter.dim() == 1 else values / parameter[0].numel() ** 0.5
        models[name] = ops.optimize(model.eval()), inputs

    experts, layers = quantised(torch.from_numpy, ops)
    x = torch.from_numpy(periodic((2, 4, 8)))
    layers["W8A8Linear"] = ops.nn.W8A8Linear.from_float(torch.nn.Linear(8, 16)), (x,)
    own = {
        "LnAddDropout": (ops.nn.LnAddDropout(8).eval(), (x, x + 1)),
        "FuseBiasGelu": (ops.nn.FuseBiasGelu("tanh"), (x,)),
        "GNSilu": (ops.nn.GNSilu(2, 4), (x,)),
        "FuseBatchNormAct2d": (ops.nn.FuseBatchNormAct2d(4, act="leaky_relu").eval(), (x[..., None],)),
        "FusedScaleMaskSoftmax": (ops.nn.FusedScaleMaskSoftmax(False, False, "causal", True, None, True, 2.0), (x,)),
        "CTCLoss": (ops.nn.CTCLoss(), (x, [[1]] * 4, [2] * 4, [1] * 4)),
        "RNNTLoss": (ops.nn.RNNTLoss(), (x[None], [[1, 2, 3]], [2], [3])),
        "Conv2dBiasAct": (ops.nn.Conv2dBiasAct(4, 4, 1, act="silu"), (x[..., None],)),
    }
    with torch.no_grad():
        cases = {
            name: (model, inputs, first_tensor(model(*inputs)))
            for name, (model, inputs) in (models | layers | own | {"function": (ops.bias_gelu, (x,))}).items()
        }
        store("torch_pickles.pt", saved(torch.save, {"cases": cases, "experts": experts}))
        states = {name: (layer.state_dict(), *cases[name][1:]) for name, (layer, _) in layers.items()}
        store("torch_states.pt", saved(torch.save, states))

        class EveryFamily(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.names = [*layers, *own]
                self.parts = torch.nn.ModuleList(cases[name][0] for name in self.names)

            def forward(self, x, rows, ids, weights):
                image, lengths = x[None].contiguous(memory_format=torch.channels_last), ids[:, 0] * 0 + 1
                moe, fused, linear, norm, gelu, group, batch, softmax, ctc, rnnt, _ = self.parts
                return (
                    *(moe(rows, ids), fused(rows, weights, ids), linear(x), norm(x, x + 1), gelu(x), group(x)),
                    *(batch(x[..., None]), softmax(x), ctc(x[:, :3], lengths[:, None], lengths, lengths)),
                    rnnt(x[None, :, :2], lengths[:1, None], lengths[:1], lengths[:1]),
                    ops.attention(image, image, image, layout="BHSD", causal=True),
                    ops.conv2d_bias_act(image, x[:, :2, :1, None], act="relu"),
                    *(ops.rmsnorm(x), ops.permute(x, (2, 0, 1)), ops.einsum("abc,adc->abd", x, x)),
                )

        rows, weights, ids = layers["FusedExperts"][1]
        module, inputs = EveryFamily(), (x, rows, ids, weights)
        store("torch_export.pt2", saved(torch.export.save, torch.export.export(module, inputs)))
        store("torch_export.pt", saved(torch.save, (inputs, module(*inputs))))


def make_paddle(paddle, ops):
    from paddle.vision.models.resnet import BasicBlock

    nn, x = paddle.nn, paddle.to_tensor(periodic((2, 4, 3, 8)))
    experts, layers = quantised(paddle.to_tensor, ops)
    paddle.save({name: layer.state_dict() for name, (layer, _) in layers.items()}, states := io.BytesIO())
    store("paddle_states", states.getvalue())
    sequence = nn.Sequential(nn.GroupNorm(2, 4), nn.Silu(), nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8))
    models = {
        "sequence": (sequence, (x,)),
        "block": (BasicBlock(4, 4), (x,)),
        "transformer": (nn.Transformer(8, 2, 1, 1, 8), (x[0], x[1])),
    }
    for name, (model, inputs) in models.items():
        model.eval()
        layers[name] = ops.optimize(model), inputs
    cases = {name: (model, inputs, model(*inputs).detach()) for name, (model, inputs) in layers.items()}
    store("paddle_pickles", pickle.dumps({"cases": cases, "experts": experts}))
    with tempfile.TemporaryDirectory() as folder:
        save_paddle_programs(paddle, ops, layers, Path(folder))
        with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
            tar.add(folder, ".")
    store("paddle_programs.tar", archive.getvalue())


def save_paddle_programs(paddle, ops, layers, folder):
    """Each in a folder, with its input and then its results in values.npz."""
    nn, F = paddle.nn, paddle.nn.functional

    class EveryFamily(nn.Layer):
        def __init__(self):
            super().__init__()
            self.moe, self.linear = layers["MoEGemm"][0], ops.nn.W8A8Linear.from_float(nn.Linear(8, 8))
            self.norm, self.group = ops.nn.LnAddDropout(8), ops.nn.GNSilu(2, 4)
            self.batch = ops.nn.FuseBatchNormAct2d(4, act="leaky_relu")

        def forward(self, x):
            ones = paddle.ones([2], "int64")
            return (
                *(self.moe(x.reshape([-1, 64]), paddle.ones([8, 1], "int64")), self.linear(x), self.norm(x, x + 1)),
                *(self.group(x), self.batch(x), ops.bias_gelu(x), ops.scale_mask_softmax_dropout(x, causal=True)),
                *(ops.attention(x, x, x, layout="BHSD"), ops.permute(x, (2, 0, 3, 1)), ops.rmsnorm(x)),
                ops.loss_ctc(x[:, 0], ones[:, None], ones, ones, time_major=False),
            )

    class Convolutions(nn.Layer):
        def __init__(self):
            super().__init__()
            self.first = nn.Sequential(nn.Conv2D(4, 16, 3, padding=1), nn.BatchNorm2D(16), nn.Hardswish())
            self.depthwise, self.up = nn.Conv2D(16, 16, 3, padding=1, groups=16), nn.Conv2DTranspose(32, 8, 2, 2)
            self.head = nn.Linear(16, 64)

        def forward(self, x):
            y = self.first(x)
            z = F.interpolate(self.depthwise(F.max_pool2d(y, 2)), scale_factor=2) * F.adaptive_avg_pool2d(y, 1)
            y = self.up(paddle.concat([y, z], 1))
            return y, F.softmax(self.head(y) * 8)

    def run(config, x):
        config.disable_glog_info()
        return [y.numpy() for y in paddle.inference.create_predictor(config).run([paddle.to_tensor(x)])]

    x = periodic((2, 4, 8, 8))
    for name, model, onednn in (
        ("every_family", EveryFamily(), None),
        ("optimised", Convolutions(), False),
        ("optimised_with_onednn", Convolutions(), True),
    ):
        model.eval()
        results = [y.numpy() for y in model(paddle.to_tensor(x))]
        prefix = folder / name / "model"
        static = paddle.jit.to_static(model, [paddle.static.InputSpec(x.shape)], full_graph=True)
        paddle.jit.save(static, str(prefix))
        if onednn is not None:
            config = paddle.inference.Config(f"{prefix}.json", f"{prefix}.pdiparams")
            config.enable_onednn() if onednn else config.disable_onednn()
            config.enable_save_optim_model(True)
            ops.enable(config)
            results = run(config, x)
            for suffix in (".json", ".pdiparams"):
                prefix.with_name(f"_optimized{suffix}").replace(prefix.with_suffix(suffix))
        np.savez(prefix.with_name("values"), x, *results)


def make_oneflow(flow, ops):
    from flowvision.models.resnet import BasicBlock

    nn, x = flow.nn, flow.tensor(periodic((2, 4, 3, 8)))
    sequence = nn.GroupNorm(2, 4), nn.SiLU(), nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8), nn.RMSLayerNorm(8)
    experts, layers = quantised(flow.tensor, ops)
    models = {"sequence": nn.Sequential(*sequence), "block": BasicBlock(4, 4)}
    layers |= {name: (ops.optimize(model.eval()), (x,)) for name, model in models.items()}
    cases = {name: (model, inputs, model(*inputs).detach()) for name, (model, inputs) in layers.items()}
    store("oneflow_pickles", pickle.dumps({"cases": cases, "experts": experts}))


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    name = sys.argv[1]
    globals()[f"make_{name}"](importlib.import_module(name), importlib.import_module(f"lightop.{name}"))
