"""Runs on each rank, started by test_global.py. Global results must equal one process's."""

import itertools
from unittest import mock

import numpy as np
import oneflow as flow
import pytest
from loss_checks import check_cross_entropy

import lightop.oneflow as ops
from tests import drivers
from tests.ops import SPECS
from tests.ops.conv import cases as conv
from tests.ops.lattice.cases import REDUCTIONS
from tests.ops.lattice.ragged import LOSS_FUNCTIONS, ragged_batch
from tests.ops.mlp.cases import FORCING
from tests.ops.quant_gemm.checkpoints import Experts
from tests.oracle.arrays import Array
from tests.oracle.comparison import Result, assert_matches, expected

PLACEMENT = flow.placement("cpu", [0, 1])
BROADCAST, SPLIT = flow.sbp.broadcast, flow.sbp.split
SHAPE = (5, 7, 12)  # odd extents, so the shards are uneven


def distributed(values, sbp=BROADCAST):
    return flow.tensor(np.float32(values)).to_global(PLACEMENT, BROADCAST).to_global(PLACEMENT, sbp)


@mock.patch(FORCING, mock.Mock(return_value=True))
def check_op(spec, axis, form):
    case = spec.case(SHAPE, **form)
    sbp, whole = BROADCAST if axis is None else SPLIT(axis), case.tensors[case.main].shape

    def own_sbp(name, shape):
        """A mask or a bias is split along with x, where it has that axis."""
        if name in ("scale", "shift") and shape == (whole[0], whole[-1]):
            return {0: SPLIT(0), 2: SPLIT(1)}.get(axis, BROADCAST)
        own_axis = -1 if axis is None or name in case.updated else axis - 3 + len(shape)
        return SPLIT(own_axis) if own_axis >= 0 and shape[own_axis] == whole[axis] else BROADCAST

    check_case(case, own_sbp, sbp, keeps_sbp=axis is None or axis in spec.split_axes(case.options))


def check_case(case, own_sbp, sbp, keeps_sbp=True):
    spec = case.spec
    tensors = {
        name: distributed(array.values, own_sbp(name, array.shape)).to(getattr(flow, array.dtype))
        for name, array in case.tensors.items()
    }
    for name in case.wanted:
        tensors[name].requires_grad_()
    outputs = spec.function(ops)(**tensors, **case.options)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    if keeps_sbp:
        assert all(output.sbp == (sbp,) for output in outputs), f"{spec} must keep {sbp}"
    if case.wanted:
        sum((o * distributed(g.values, sbp)).sum() for o, g in zip(outputs, case.grads, strict=True)).backward()
    grads = {name: Array(tensors[name].grad.numpy()) for name in case.wanted}
    result = Result(
        [Array(o.numpy()) for o in outputs], grads, {name: Array(tensors[name].numpy()) for name in case.updated}
    )
    assert_matches(result, expected(case), f"{spec} under {sbp}")


@mock.patch(FORCING, mock.Mock(return_value=True))
def check_block(name, shape, axes):
    case = SPECS[name].case(shape)
    tensors = {
        name: distributed(array.values, SPLIT(axes[name]) if name in axes else BROADCAST).to(getattr(flow, array.dtype))
        for name, array in case.tensors.items()
    }
    leaves = {name: tensors[name].requires_grad_() for name in case.wanted}
    y = getattr(ops, case.spec.function_name)(**tensors, **case.options)
    (y * distributed(case.grads[0].values)).sum().backward()
    result = Result([Array(y.numpy())], {name: Array(leaf.grad.numpy()) for name, leaf in leaves.items()})
    assert_matches(result, expected(case), f"{name} split along {axes}")


def check_rope(spec, letter, form):
    case = spec.case((3, 5, 4, 2, 12, 8, "BS"), **form)
    sbps = {4: SPLIT(case.options["layout"].index(letter)), 3: {"B": SPLIT(0), "S": SPLIT(1)}.get(letter, BROADCAST)}
    check_case(case, lambda name, shape: sbps.get(len(shape), BROADCAST), sbps[4])


def check_lora(sbp):
    check_case(SPECS["lora"].case(((5, 7), 12, 6, 3)), lambda name, shape: sbp if len(shape) == 3 else BROADCAST, sbp)


def check_convolution(axis, data_format):
    case = conv.CONV.case(conv.Problem(4, 6, 4, 8, 3, 2, "same"), data_format=data_format)
    sbps = {"x": SPLIT(axis), "weight": BROADCAST, "bias": BROADCAST, "residual": SPLIT(0)}
    y = ops.conv2d_bias_act(**{n: distributed(a.values, sbps[n]) for n, a in case.tensors.items()}, **case.options)
    assert_matches(Result([Array(y.numpy())], {}), expected(case), f"a convolution split on axis {axis}")


def check_quantised_ops():
    rng, local = np.random.default_rng(0), drivers.make(drivers.Key("oneflow", "eager", "cpu"))
    w1, w2 = Experts.random((3, 64, 64), 4, 32, True, True).packed(local), Experts.random((3, 64, 32)).packed(local)
    wide = Experts.random((3, 7, 64), 8).packed(local)
    x, slot_rows, weights = (rng.standard_normal(shape) for shape in [(5, 64), (5, 2, 64), (5, 2)])
    ids, b, channels = rng.integers(-1, 3, (5, 2)), rng.integers(-128, 128, (64, 7)), rng.standard_normal(7)

    def check(function, arrays, axes, result_axis):
        """Split along `axes`, the result must stay split and equal one process's."""
        wanted = function(*(flow.tensor(np.float32(array)) for array in arrays))
        sbps = [BROADCAST if axis is None else SPLIT(axis) for axis in axes]
        y = function(*map(distributed, arrays, sbps))
        assert result_axis is None or y.sbp == (SPLIT(result_axis),)
        np.testing.assert_allclose(y.numpy(), wanted.numpy(), rtol=0, atol=1e-5 * np.abs(wanted.numpy()).max())

    def dense(x, b, scale, bias):
        a, scale_a = ops.quantize_per_token(x)
        return ops.gemm_w8a8(a, b.to(flow.int8), scale_a, scale, out_dtype=flow.float32, bias=bias)

    def routed(layer_class, experts, *options):
        def function(x, weights, ids):
            layer = layer_class(*experts, *options)
            layer = layer.to_global(PLACEMENT, BROADCAST).half() if x.is_global else layer
            return layer(x, topk_ids=ids.int(), topk_weights=weights)

        return function

    check(dense, (x, b, channels, channels), (0, None, None, None), 0)
    check(lambda x, b: dense(x, b, 0.5, None), (x, b), (0, None), 0)
    check(dense, (x, b, channels, channels), (None, 1, 0, 0), 1)
    check(dense, (x, b, channels, channels), (1, 0, None, None), None)
    for experts, bits in [(w1, 16), (w1, 8), (wide, 8)]:
        for rows, axis in [(x, 0), (slot_rows, 0), (slot_rows, 1), (x, 1)]:
            check(routed(ops.nn.MoEGemm, [experts], bits), (rows, weights, ids), (axis,) * 3, None if axis else 0)
    check(routed(ops.nn.FusedExperts, [w1, w2]), (x, weights, ids), (0, 0, 0), 0)

    def packed_where_x_is(x, values, ids):
        experts = ops.pack_experts(values.to(flow.int8), values[:, :, :1], bits=4)
        return ops.moe_gemm_w4a16(x, (experts if x.is_local else experts.to(PLACEMENT)), ids.int())

    def linear(x):
        flow.manual_seed(0)
        stock = flow.nn.Linear(64, 7)
        return ops.nn.W8A8Linear.from_float(stock.to_global(PLACEMENT, BROADCAST) if x.is_global else stock)(x)

    check(packed_where_x_is, (x, rng.integers(-8, 8, (3, 7, 64)), ids), (0, None, 0), 0)
    check(linear, (rng.standard_normal((6, 3, 64)),), (0,), 0)


def check_split_running_statistics_are_refused():
    with pytest.raises(ValueError, match="running_mean is updated in place, so it must be broadcast"):
        ops.bn_relu(distributed(np.ones((4, 2))), distributed(np.ones(2), SPLIT(0)), None, training=True)


class Dropped(flow.nn.Graph):
    def build(self, x):
        return dropped(x)


def dropped(x):
    return ops.rn_add_dropout(x, x * 0, p=0.5, return_sum=True)[1]


def check_drawn_masks():
    for make in (lambda: dropped, Dropped):
        shards = make()(distributed(np.ones((2, 500)), SPLIT(0))).numpy()
        assert 0.4 < (shards[0] == shards[1]).mean() < 0.6, "shards must draw different masks"
        replica = make()(distributed(np.ones((1, 500)))).to_local()
        replicas = replica.to_global(PLACEMENT, SPLIT(0)).numpy()
        assert (replicas[0] == replicas[1]).all(), "replicas must draw the same mask"


class Training(flow.nn.Graph):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.add_optimizer(flow.optim.SGD(model.parameters(), lr=0.1, momentum=0.9))

    def build(self, x, target):
        loss = ((self.model(x) - target) ** 2).mean()
        loss.backward()
        return loss


def check_graph_training():
    def losses(prepare, sbp):
        flow.manual_seed(0)
        model = flow.nn.Sequential(flow.nn.Linear(12, 12), flow.nn.LayerNorm(12)).to_global(PLACEMENT, BROADCAST)
        graph, rng = Training(prepare(model)), np.random.default_rng(0)
        x, target = (distributed(rng.standard_normal((6, 12)), sbp) for _ in range(2))
        return [graph(x, target).numpy().item() for _ in range(5)]

    np.testing.assert_allclose(losses(ops.optimize, SPLIT(0)), losses(lambda model: model, BROADCAST), rtol=1e-5)


def check_loss(name, batch, axis, **options):
    """Split on the batch, whose axis in the logits is `axis`. A mean must be over the samples of both ranks."""

    def outcome(logits, *integers):
        loss = getattr(ops, name)(logits.requires_grad_(), *integers, blank=0, **options)
        (loss * loss).sum().backward()
        return loss, logits.grad

    logits, *integers = batch
    tensors = [distributed(logits, SPLIT(axis)), *(distributed(array, SPLIT(0)).int() for array in integers)]
    got = outcome(*tensors)
    if batch.targets.ndim == 2:
        assert got[0].sbp == (SPLIT(0) if options["reduction"] == "none" else flow.sbp.partial_sum,)
    with_lists = outcome(tensors[0].detach(), *(array.tolist() for array in integers))
    for own, wanted in zip(got + with_lists, outcome(*map(flow.tensor, batch)) * 2, strict=True):
        np.testing.assert_allclose(own.numpy(), wanted.numpy(), rtol=1e-5, equal_nan=False, err_msg=f"{name} {options}")


class LossTraining(flow.nn.Graph):
    def __init__(self, model, loss):
        super().__init__()
        self.model, self.loss = model, loss
        self.add_optimizer(flow.optim.SGD(model.parameters(), lr=0.1))

    def build(self, x, *integers):
        loss = self.loss(self.model(x), *integers)
        loss.backward()
        return loss


def check_graph_training_on_a_loss(name):
    def losses(logits_sbp, sbp):
        flow.manual_seed(0)
        model = flow.nn.Linear(7, 7).to_global(PLACEMENT, BROADCAST)
        graph = LossTraining(model, ops.nn.CTCLoss() if name == "loss_ctc" else ops.nn.RNNTLoss())
        x, *integers = ragged_batch(name, samples=6)
        tensors = distributed(x, logits_sbp), *(distributed(array, sbp).int() for array in integers)
        return [graph(*tensors).numpy().item() for _ in range(3)]

    whole = losses(BROADCAST, BROADCAST)
    assert whole[-1] < whole[0]
    np.testing.assert_allclose(losses(SPLIT(int(name == "loss_ctc")), SPLIT(0)), whole, rtol=1e-5)


def check_permute(axis, dims):
    values = np.arange(np.prod(SHAPE)).reshape(SHAPE)
    x = distributed(values, SPLIT(axis)).requires_grad_()
    incoming = []
    x.register_hook(lambda grad: incoming.append(grad.sbp))
    y = ops.permute(x, dims)
    y.backward(y.detach())
    assert y.sbp == (SPLIT(dims.index(axis)),)
    assert incoming[0] == x.sbp  # OneFlow calls the hook again for the accumulated gradient
    np.testing.assert_array_equal(y.numpy(), values.transpose(dims))
    np.testing.assert_array_equal(x.grad.numpy(), values)


for each_axis, each_order in itertools.product(range(3), itertools.permutations(range(3))):
    check_permute(each_axis, each_order)
for each_spec in (spec for spec in SPECS.values() if spec.split_axes):
    for each_axis, each_form in itertools.product((0, 1, 2, None), each_spec.forms):
        check_op(each_spec, each_axis, each_form)
for each_axis, each_format in itertools.product((0, 1, 3), ("NHWC", "NCHW")):
    check_convolution(each_axis, each_format)
check_block("mlp", SHAPE, {"w1": 0, "b1": 0, "w2": 1})
check_block("gated_mlp", SHAPE, {"gate": 0, "up": 0, "down": 1})
check_block("fused_experts", (7, 12), {"x": 0, "topk_weights": 0, "topk_ids": 0})
for each_spec, each_letter in itertools.product((SPECS["rope"], SPECS["rmsnorm_rope"]), "BSH"):
    for each_form in each_spec.forms:
        check_rope(each_spec, each_letter, each_form)
for each_axis in (0, 1):
    check_lora(SPLIT(each_axis))
check_quantised_ops()
check_cross_entropy()
for each_reduction in REDUCTIONS:
    each_batch = ragged_batch("loss_ctc")
    check_loss("loss_ctc", each_batch, 1, reduction=each_reduction)
    check_loss("loss_ctc", each_batch.batch_major(), 0, reduction=each_reduction, time_major=False)
    check_loss("loss_ctc", each_batch.concatenated(), 1, reduction=each_reduction)
    check_loss("loss_rnnt", ragged_batch("loss_rnnt"), 0, reduction=each_reduction)
for each_name in LOSS_FUNCTIONS:
    check_graph_training_on_a_loss(each_name)
flow.manual_seed(flow.env.get_rank())  # ranks must agree on a mask even when their generators do not
check_drawn_masks()
check_split_running_statistics_are_refused()
check_graph_training()
print("all checks passed")
