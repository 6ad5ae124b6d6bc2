"""optimize(model) on PyTorch's own layers: runs in a Sequential, batch norms and the transformer layers."""

import copy

import pytest
import torch
from torch import nn

import lightop.torch as ops
from tests.models.torch.family import Family, FamilyChecks, assert_same_results, called_ops, report_of


def noise(model, device, *shape):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)), device="cpu")
    return x.to(device, next(model.parameters()).dtype)


def convolutional():
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True)),
        *(nn.Conv2d(8, 8, 1), nn.GroupNorm(2, 8), nn.SiLU()),
        *(nn.Conv2d(8, 8, 1), nn.CELU(0.5), nn.GroupNorm(4, 8, eps=0.1)),
        *(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8)),
    )


def dense():
    return nn.Sequential(
        *(nn.Linear(16, 32), nn.GELU("tanh")),
        *(nn.Dropout(0.0), nn.LayerNorm(32, eps=0.1)),
        *(nn.Linear(32, 16, bias=False), nn.GELU()),
        *(nn.Dropout(0.0), nn.RMSNorm(16)),
    )


def transformer(dropout=0.0, **options):
    options |= {"d_model": 16, "nhead": 2, "dim_feedforward": 32, "dropout": dropout}
    return nn.Transformer(
        **options,
        num_decoder_layers=1,
        custom_encoder=nn.TransformerEncoder(nn.TransformerEncoderLayer(**options), 1, enable_nested_tensor=False),
    )


def translate(model, device):
    source, target = (noise(model, device, length, 3, 16) for length in (7, 5))
    if model.batch_first:
        source, target = source.transpose(0, 1).contiguous(), target.transpose(0, 1).contiguous()

    def padding(length):
        return torch.arange(length, device=device) >= torch.tensor([[7], [4], [3]], device=device)

    def later(queries, keys):
        return torch.ones(queries, keys, dtype=torch.bool, device=device).triu(1)

    masks = later(7, 7), later(5, 5), later(5, 7), padding(7), padding(5), padding(7)
    return model(source, target, *masks, src_is_causal=False, tgt_is_causal=True)


CONVOLUTIONAL = Family(
    "convolutional",
    convolutional,
    lambda model, device: model(noise(model, device, 4, 3, 8, 10)),
    frozenset({"bn_act", "gn_silu", "celu_gn"}),
    rate=1e-2,
)
DENSE = Family(
    "dense",
    dense,
    lambda model, device: model(noise(model, device, 4, 5, 16)),
    frozenset({"bias_gelu", "layernorm", "rmsnorm"}),
)
POST_NORM = Family("post-norm", transformer, translate, frozenset({"ln_add_dropout", "ln_add_dropout_bias"}))
PRE_NORM = Family(
    "pre-norm",
    lambda: transformer(norm_first=True, batch_first=True, activation="gelu"),
    translate,
    frozenset({"ln_add_dropout", "bias_gelu", "bias_dropout_add"}),
)
FAMILIES = [CONVOLUTIONAL, DENSE, POST_NORM, PRE_NORM]


@pytest.mark.parametrize("family", FAMILIES, ids=str)
class TestFamilies(FamilyChecks):
    def test_a_later_cast_to_float64_runs_the_stock_code(self, family, device):
        stock, fused = (model.double() for model in family.pair(device))
        torch.testing.assert_close(family.run(fused, device), family.run(stock, device))


def pair(model, device):
    return model.to(device), ops.optimize(copy.deepcopy(model))


ACTIVATIONS = [nn.ReLU6(), nn.LeakyReLU(0.3), nn.SiLU(), nn.GELU(), nn.GELU("tanh"), nn.Hardswish()]


@pytest.mark.parametrize("activation", [*ACTIVATIONS, nn.Hardsigmoid(), nn.Sigmoid(), nn.Tanh()], ids=str)
def test_each_activation_after_a_batch_norm(activation, device):
    stock, fused = pair(nn.Sequential(nn.BatchNorm1d(8), activation), device)
    for model in (stock, fused):
        nn.init.constant_(model[0].weight, 4)
    x = noise(stock, device, 64, 8)
    assert called_ops(lambda: fused(x)) == {"bn_act"}
    torch.testing.assert_close(fused(x), stock(x))


@pytest.mark.parametrize("options", [{"momentum": None}, {"track_running_stats": False}, {"affine": False}], ids=str)
@pytest.mark.parametrize("activation", [nn.ReLU(), nn.Identity()], ids=str)
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_batch_statistics_follow_the_stock_layers(rank, activation, options, device):
    stock, fused = pair(nn.Sequential(getattr(nn, f"BatchNorm{rank}d")(4, **options), activation), device)
    torch.manual_seed(0)
    for training in (True, True, False, True):
        x = torch.randn(5, 4, *[3] * rank, device=device) + 1
        torch.testing.assert_close(fused.train(training)(x), stock.train(training)(x))
        torch.testing.assert_close(fused.state_dict(), stock.state_dict())
    with pytest.raises(ValueError, match="expected"):
        fused(torch.ones(2, 4, 2, 2, 2, 2, device=device))


@pytest.mark.parametrize("norm", [nn.LayerNorm(4), nn.GroupNorm(2, 4), nn.BatchNorm1d(4)], ids=str)
def test_the_stock_keyword_is_taken(norm, device):
    stock, fused = pair(copy.deepcopy(norm), device)
    x = torch.randn(3, 4, 4, device=device)
    torch.testing.assert_close(fused(input=x), stock(input=x))


@pytest.mark.parametrize(
    "edit",
    [
        lambda model: model[:1],
        lambda model: model[:3],
        lambda model: model.insert(1, nn.Tanh()),
        lambda model: model.__setitem__(1, nn.ReLU()) or model,
        lambda model: model.__delitem__(2) or model,
    ],
    ids=["first", "slice", "insert", "replace", "delete"],
)
def test_a_sequence_may_be_sliced_or_edited(edit, device):
    stock, fused = map(edit, DENSE.pair(device))
    assert_same_results(DENSE.results(fused, device), DENSE.results(stock, device))


@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm])
def test_dropout_before_a_norm_follows_its_own_mode(norm, device):
    stock, fused = pair(nn.Sequential(nn.Dropout(1.0), norm(8)), device)
    x = noise(stock, device, 4, 8)
    assert not fused(x).any()
    for model in (stock, fused):
        model[0].eval()
    torch.testing.assert_close(fused(x), stock(x))


@pytest.mark.parametrize(
    "layers",
    [
        (nn.Conv1d(8, 8, 1), nn.SELU()),
        (nn.CELU(inplace=True), nn.GroupNorm(2, 8)),
    ],
    ids=["no-op-for-it", "in-place"],
)
def test_a_sequence_with_nothing_to_fuse_is_left_silently(layers):
    model = nn.Sequential(*layers)
    assert "Sequential" not in report_of(model)
    assert type(model) is nn.Sequential


def test_a_subclass_of_a_sequence_keeps_what_it_adds(device):
    class Residual(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    stock, x = Residual(nn.Linear(8, 8), nn.GELU()).to(device), torch.randn(3, 8, device=device)
    fused = ops.optimize(copy.deepcopy(stock))
    assert called_ops(lambda: torch.testing.assert_close(fused(x), stock(x))) == {"bias_gelu"}


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("dropout", ["dropout", "dropout1", "dropout2", "dropout3"])
def test_each_dropout_of_a_transformer_layer_stays_in_its_place(dropout, norm_first, device):
    family = Family("", lambda: transformer(norm_first=norm_first, activation=nn.GELU("tanh")), translate, frozenset())
    stock, fused = family.pair(device)
    for model in (stock, fused):
        for name, layer in model.named_modules():
            if name.endswith(f".{dropout}"):
                layer.p = 1.0
    assert_same_results(family.results(fused, device), family.results(stock, device))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_the_encoder_keeps_its_fast_path(device):
    stock, fused = pair(
        nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2).eval(), device
    )
    x, padding = (
        noise(stock, device, 2, 5, 16),
        torch.arange(5, device=device) >= torch.tensor([[5], [3]], device=device),
    )
    with torch.no_grad():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            y = fused(x, src_key_padding_mask=padding)
        torch.testing.assert_close(y, stock(x, src_key_padding_mask=padding))
    assert "aten::_transformer_encoder_layer_fwd" in {event.key for event in profile.key_averages()}
