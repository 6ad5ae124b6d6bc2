"""The quantised layers under PyTorch's compilers, loaders and autocast, and beside the libraries that they serve."""

import io
import runpy

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import lightop.torch as ops
from tests import ROOT, drivers
from tests.ops.quant_gemm.checkpoints import Experts, read_back

HIDDEN, INNER, EXPERTS = 128, 64, 4
CPU = drivers.make(drivers.Key("torch", "eager", "cpu"))


class Model(torch.nn.Module):
    """Every quantised op."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        w1 = Experts.random((EXPERTS, 2 * INNER, HIDDEN), 4, 32, True, True, seed).packed(CPU, "gptq", "float16")
        w2 = Experts.random((EXPERTS, HIDDEN, INNER), seed=seed).packed(CPU)
        wide = Experts.random((EXPERTS, 8, HIDDEN), 8, seed=seed).packed(CPU)
        self.linear = ops.nn.W8A8Linear.from_float(torch.nn.Linear(HIDDEN, HIDDEN))
        self.block = ops.nn.FusedExperts(w1, w2)
        self.products = torch.nn.ModuleList([ops.nn.MoEGemm(w1, 8), ops.nn.MoEGemm(wide)])

    def forward(self, x, weights, ids):
        rows, scale = ops.quantize_per_token(x[:, 0])
        plain = ops.gemm_w8a8(rows, self.linear.weight.T, scale, 0.5, out_dtype=x.dtype)
        y = self.linear(x)[:, 1]
        products = [product(y, ids, weights) for product in (self.block.w1, *self.products)]
        return plain, y, self.block(y, weights, ids), *products


def inputs(tokens, device):
    ids = torch.randint(-1, EXPERTS, (tokens, 2), device=device)
    return torch.randn(tokens, 3, HIDDEN, device=device), torch.rand(tokens, 2, device=device), ids


def assert_same(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


@torch.no_grad()
def test_one_compiled_graph_serves_any_number_of_tokens(device):
    model = Model().to(device)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    compiled(*inputs(9, device))
    with torch.compiler.set_stance("fail_on_recompile"):
        for arguments in (inputs(5, device), inputs(70, device)):
            assert_same(compiled(*arguments), model(*arguments))


def test_experts_as_an_argument_of_a_compiled_function(device):
    (x, _, ids), model = inputs(5, device), Model().to(device)
    torch.compiler.reset()
    compiled = torch.compile(ops.moe_gemm_w4a16, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows, experts in [(x[:, 0], model.block.w1.experts), (x[:, 0, :INNER], model.block.w2.experts)]:
        assert_same(compiled(rows, experts, ids), ops.moe_gemm_w4a16(rows, experts, ids))


@pytest.mark.parametrize("strict", [False, True])
def test_export(device, strict):
    model, file, shapes = Model().to(device), io.BytesIO(), [{0: torch.export.Dim("tokens")}] * 3
    torch.export.save(torch.export.export(model, inputs(9, device), dynamic_shapes=shapes, strict=strict), file)
    arguments = inputs(5, device)
    assert_same(torch.export.load(io.BytesIO(file.getvalue())).module()(*arguments), model(*arguments))


@pytest.mark.filterwarnings("ignore:Error detected in")
def test_compiling_for_training_is_refused():
    torch.compiler.reset()
    layer = torch.compile(ops.nn.W8A8Linear(8, 8), fullgraph=True, backend="aot_eager")
    with pytest.raises(RuntimeError, match="has no gradient"):
        layer(torch.ones(2, 8, requires_grad=True)).sum().backward()


def test_a_state_saved_on_the_cpu_loads_on_any_device(device):
    saved, model = Model(), Model(seed=1).to(device)
    model.load_state_dict(safetensors.torch.load(safetensors.torch.save(saved.state_dict())))
    arguments = inputs(9, device)
    assert_same(model(*arguments), saved.to(device)(*arguments))


def test_layers_built_on_the_meta_device_take_a_state(device):
    def build():
        experts = ops.ExpertWeights.empty(EXPERTS, HIDDEN, INNER, bits=4)
        return torch.nn.ModuleList([ops.nn.W8A8Linear(HIDDEN, HIDDEN), ops.nn.MoEGemm(experts)])

    model = Model().to(device)
    state = torch.nn.ModuleList([model.linear, model.block.w2]).state_dict()
    with torch.device("meta"):
        assigned, copied = build(), build()
    assigned.load_state_dict(state, assign=True)
    copied.to_empty(device=device).load_state_dict(state)
    assert_same([assigned.state_dict(), copied.type(torch.float16).state_dict()], [state, state])


def test_autocast_gives_a_linear_layers_dtype(device):
    with torch.autocast(device, torch.bfloat16):
        plain, *results = Model().to(device)(*inputs(5, device))
        x, weights, ids = inputs(5, device)
        results.append(Model().to(device).block(x[:, 0], weights, ids))
    assert (plain.dtype, {y.dtype for y in results}) == (torch.float32, {torch.bfloat16})


@pytest.mark.parametrize("family", ["Mixtral", "Qwen3Moe"])
@torch.no_grad()
def test_a_hugging_face_block_on_the_dequantised_weights(device, family):
    sizes = {"hidden_size": HIDDEN, "intermediate_size": INNER, "vocab_size": 8, "num_hidden_layers": 1}
    counts = {"num_local_experts": EXPERTS} if family == "Mixtral" else {"num_experts": EXPERTS}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
    config = getattr(transformers, f"{family}Config")(**sizes, **counts, **heads, moe_intermediate_size=INNER)
    torch.manual_seed(0)
    block = transformers.AutoModel.from_config(config, experts_implementation="eager").layers[0].mlp.eval().to(device)
    w1 = Experts.random((EXPERTS, 2 * INNER, HIDDEN), 4, 64, asymmetric=True)
    w2 = Experts.random((EXPERTS, HIDDEN, INNER), 4, 32, asymmetric=True)
    block.experts.gate_up_proj.copy_(torch.from_numpy(w1.dequantized()))
    block.experts.down_proj.copy_(torch.from_numpy(w2.dequantized()))

    x = torch.randn(21, HIDDEN, device=device)
    _, weights, ids = block.gate(x)
    y = ops.fused_experts(x, w1.packed(CPU, "awq").to(device), w2.packed(CPU, "awq").to(device), weights, ids)
    wanted = block(x[None])[0]
    torch.testing.assert_close(y, wanted, rtol=0, atol=1e-5 * wanted.abs().max().item())


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("pack-quantized", {"num_bits": 4, "strategy": "group", "group_size": 128}),
        ("pack-quantized", {"num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": False}),
        ("pack-quantized", {"num_bits": 4, "strategy": "channel", "symmetric": False}),
        ("pack-quantized", {"num_bits": 4, "strategy": "tensor", "symmetric": False}),
        ("pack-quantized", {"num_bits": 8, "strategy": "channel"}),
        ("int-quantized", {"num_bits": 4, "strategy": "group", "group_size": 64, "symmetric": False}),
        ("int-quantized", {"num_bits": 8, "strategy": "channel"}),
        ("int-quantized", {"num_bits": 8, "strategy": "tensor"}),
    ],
    ids=str,
)
def test_what_the_compressed_tensors_package_writes(device, format, options):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**options))
    compressor = BaseCompressor.get_value_from_registry(format)

    def compressed(weight):
        groups = (
            weight.view(1, -1)
            if options["strategy"] == "tensor"
            else weight.view(20, -1, options.get("group_size", 256))
        )
        scale, zero_point = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)
        scale = scale.bfloat16().float()  # so that every product is exact
        return compressor.compress({"weight": weight, "weight_scale": scale, "weight_zero_point": zero_point}, scheme)

    torch.manual_seed(0)
    states = [compressed(weight) for weight in torch.randn(3, 20, 256) + 0.5]
    stacked = {name: torch.stack([state[name] for state in states]) for name in states[0]}
    experts = ops.pack_experts(
        stacked["weight_packed" if format == "pack-quantized" else "weight"],
        stacked["weight_scale"],
        bits=options["num_bits"],
        zero_point=stacked.get("weight_zero_point"),
        format="compressed-tensors",
    )
    wanted = torch.stack([compressor.decompress(state, scheme)["weight"] for state in states])
    np.testing.assert_array_equal(read_back(CPU, experts), wanted.numpy())


def test_the_table_of_perplexities_on_a_small_untrained_model(device, capsys):
    compare = runpy.run_path(str(ROOT / "benchmarks" / "perplexity.py"))["compare"]
    sizes = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=1))
    compare(model.to(device).eval(), torch.randint(64, (2, 32), device=device))
    stock, *others = (float(row.split("|")[2]) for row in capsys.readouterr().out.splitlines()[2:])
    assert others == pytest.approx([stock] * 7, rel=0.03)
