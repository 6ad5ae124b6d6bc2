"""The functions on DTensors. Results and gradients must match the oracle, or one process's, dropout included."""

import contextlib
import functools
import itertools
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.utils.checkpoint import checkpoint

import lightop.torch as ops
from lightop._ops.attention import ops as _attention
from tests import drivers
from tests.ops import SPECS
from tests.ops.attention import cases as attention
from tests.ops.attention.varlen_cases import varlen_case
from tests.ops.conv import cases as conv
from tests.ops.einsum import problems as einsum
from tests.ops.lattice.cases import REDUCTIONS
from tests.ops.lattice.ragged import ragged_batch
from tests.ops.mlp.cases import FORCING
from tests.ops.quant_gemm.checkpoints import Experts
from tests.oracle.comparison import Result, assert_matches, expected

LOCAL = drivers.make(drivers.Key("torch", "eager", "cpu"))
SHAPE = (5, 7, 12)  # odd extents, so the shards are uneven
SUM = "sum"
EVERYTHING = {"bias": "1HQK", "relative": True, "mask": "B11K", "p": 0.2}


def placements(axes):
    """For each dimension of the mesh, `axes` has the axis that it splits, None or SUM."""
    return tuple(Replicate() if axis is None else Partial() if axis == SUM else Shard(axis) for axis in axes)


def spread(tensor, mesh, axes):
    whole = distribute_tensor(
        tensor.detach(), mesh, placements(None if a == SUM else a for a in axes), src_data_rank=None
    )
    part = whole.to_local().clone()
    for axis, place in zip(axes, mesh.get_coordinate(), strict=True):
        part = part * (2, -1)[place] if axis == SUM else part  # exact in any dtype
    result = DTensor.from_local(part, mesh, placements(axes), shape=tensor.shape, stride=whole.stride())
    return result.requires_grad_(tensor.requires_grad)


@contextlib.contextmanager
def collectives(count):
    """Requires that many, unless it is None."""
    with contextlib.nullcontext() if count is None else CommDebugMode() as mode:
        yield
    assert count is None or mode.get_total_counts() == count, mode.get_comm_counts()


def check_case(mesh, case, answers, axes_of, result_axes, incoming_axes, silent):
    """`axes_of(name, shape)` places each input. A `silent` call communicates neither forward nor backward."""
    tensors = {
        name: spread(LOCAL.tensor(array, name in case.wanted), mesh, axes_of(name, array.shape))
        for name, array in case.tensors.items()
    }
    context = f"{case.spec.name} with {case.options} on { {n: (t.shape, t.placements) for n, t in tensors.items()} }"
    incoming = [spread(LOCAL.tensor(grad), mesh, incoming_axes) for grad in case.grads if case.wanted]
    with collectives(0 if silent else None):
        outputs = case.spec.function(ops)(**tensors, **case.options)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        grads = torch.autograd.grad(outputs, [tensors[name] for name in case.wanted], incoming) if incoming else ()
    assert result_axes is None or all(output.placements == placements(result_axes) for output in outputs), context

    def whole(tensor):
        return LOCAL.array(tensor.full_tensor())

    grads = dict(zip(case.wanted, map(whole, grads), strict=True))
    result = Result(list(map(whole, outputs)), grads, {name: whole(tensors[name]) for name in case.updated})
    assert_matches(result, answers, context)


@mock.patch(FORCING, mock.Mock(return_value=True))
def check_ops(mesh, layouts, shape=SHAPE):
    """`layouts` has pairs: the axes of x, and those of the incoming gradient or None for the result's."""
    for spec in (spec for spec in SPECS.values() if spec.split_axes):
        for form in spec.forms:
            case = spec.case(shape, **form)
            answers, whole = expected(case), case.tensors[case.main].shape
            for axes, incoming in layouts:

                def axes_of(name, own, axes=axes, case=case, whole=whole):
                    """A weight, a mask or a bias is split along with x, where it has that axis."""
                    if own == whole and name not in case.spec.broadcasting:
                        return axes
                    if name in ("scale", "shift") and own == (whole[0], whole[-1]):
                        return [{0: 0, 2: 1}.get(axis) for axis in axes]
                    shifted = [-1 if a in (None, SUM) or name in case.updated else a - 3 + len(own) for a in axes]
                    return [a if a >= 0 and own[a] == whole[a - len(own)] > 1 else None for a in shifted]

                kept = tuple(axis if axis in spec.split_axes(case.options) else None for axis in axes)
                # Where a split must move anyway, DTensor may find it cheapest to split a block's inner axis.
                result = None if kept != axes and spec.name in ("mlp", "gated_mlp") else kept
                check_case(mesh, case, answers, axes_of, result, incoming or kept, kept == axes and not incoming)


@mock.patch(FORCING, mock.Mock(return_value=True))
def check_blocks(mesh):
    """Tokens stay split. With tensor parallelism the inner axis does, and the result is a partial sum."""
    for layout, first, second in (("out_in", 0, 1), ("in_out", 1, 0)):
        inner = {"w1": first, "gate": first, "up": first, "b1": 0, "w2": second, "down": second}
        for name, without in (("mlp", ()), ("mlp", ("b2",)), ("gated_mlp", ())):
            case = SPECS[name].case(SHAPE, without=without, weight_layout=layout)
            result = None if "b2" in case.tensors else [SUM]
            case = replace(case, options=case.options | case.absent)
            check_case(
                mesh, case, expected(case), lambda name, _, axes=inner: [axes.get(name)], result, [None], bool(result)
            )
    for form in SPECS["fused_experts"].forms:
        case, tokens = SPECS["fused_experts"].case((7, 12), **form), ("x", "topk_weights", "topk_ids")
        check_case(
            mesh, case, expected(case), lambda name, _, split=tokens: [0 if name in split else None], [0], [0], True
        )


LEADING_AXES = {"bias": "BH", "masked_out": "BH", "relative_bias": "H", "sinks": "H", "key_lengths": "B"}
LEADING_AXES |= {"q_starts": "", "k_starts": ""}


def check_attention(mesh, case, letters, kept=None):
    """Splits each tensor that has them along the batch, B, the heads, H, or the sequence, S."""

    own_layout = case.options.get("layout", "SHD")

    def axes(letters, layout=own_layout):
        return [layout.index(letter) if letter in layout else None for letter in letters]

    def axes_of(name, shape):
        layout = LEADING_AXES.get(name, own_layout)
        return [a if a is not None and (shape[a] > 1 or name == case.main) else None for a in axes(letters, layout)]

    result = axes(kept or letters)
    check_case(mesh, case, expected(case), axes_of, result, result, silent=kept is None)


def grouped(heads, kv_heads, layout="BSHD", batch=3, **options):
    return attention.case((batch, heads, 5, 7, 8), "float32", kv_heads=kv_heads, layout=layout, **EVERYTHING | options)


def check_all_attention(mesh):
    for letter in "BH":
        for layout, heads in itertools.product(attention.LAYOUTS, [(3, 3), (6, 2), (5, 1)]):
            check_attention(mesh, grouped(*heads, layout), letter)
        for layout in attention.PACKED_LAYOUTS:
            packed = attention.case((3, 4, 5, 5, 8), "float32", packed=True, layout=layout, **EVERYTHING)
            check_attention(mesh, packed, letter)
        check_attention(mesh, grouped(4, 2, "SBHD", bias="B1QK", mask="BHQK", causal=True), letter)
        extras = {"sinks": True, "key_lengths": [7, 2, 5], "window": 3, "softcap": 2.0, "value_depth": 5}
        check_attention(mesh, grouped(4, 2, **extras), letter)
        check_attention(mesh, grouped(1, 1, batch=1), letter, kept=letter)  # one rank has nothing
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(_attention, "_ask_teller", lambda *problem: False)  # as for float32 on a GPU
            check_attention(mesh, grouped(3, 3), letter)
    check_attention(mesh, varlen_case([3, 0, 6], heads=4, kv_heads=2, dtype="float32", sinks=True, p=0.2), "H")
    check_attention(mesh, grouped(4, 2, causal=True), "S", kept="-")
    check_attention(mesh, grouped(6, 3), "H", kept="-")  # the ranks would have 3 heads each, but 2 and 1 of k and v


def check_rope_and_lora(mesh):
    for name, letter in itertools.product(("rope", "rmsnorm_rope"), "BSH"):
        for form in SPECS[name].forms:
            case = SPECS[name].case((3, 5, 4, 2, 12, 8, "BS"), **form)
            axis = [case.options["layout"].index(letter)]

            def axes_of(name, shape, axis=axis, letter=letter):
                return axis if len(shape) == 4 else ["BS".index(letter) if len(shape) == 3 and letter != "H" else None]

            check_case(mesh, case, expected(case), axes_of, axis, axis, silent=True)
    case = SPECS["lora"].case(((5, 7), 12, 6, 3))
    for axis in ([0], [1]):

        def axes_of(name, shape, axis=axis):
            return axis if len(shape) == 3 else [None]

        check_case(mesh, case, expected(case), axes_of, axis, axis, silent=True)
    x, weight, a, b = (torch.randn(shape, requires_grad=True) for shape in [(5, 12), (6, 12), (3, 12), (6, 3)])
    linear = functools.partial(ops.lora_linear, scale=0.5, p=0.25, seed=3)
    check_function(mesh, linear, [x, weight.detach(), a, b], [[0], [None], [None], [None]], [0])
    check_function(mesh, linear, [x, weight, a, b], [[None], [0], [None], [0]], None, count=None)


def check_function(mesh, function, tensors, axes, result_axes, count=0, exact=False):
    """Against one process. A tensor whose `axes` are None stays plain. Forward must make `count` collectives."""

    def outcome(tensors, count):
        with collectives(count):
            y = function(*tensors)
        leaves = [tensor for tensor in tensors if tensor.requires_grad]
        # A partial result makes the gradient of its square partial too.
        return y, *(torch.autograd.grad((y * y).sum(), leaves) if leaves else ())

    got = outcome([t if own is None else spread(t, mesh, own) for t, own in zip(tensors, axes, strict=True)], count)
    assert result_axes is None or got[0].placements == placements(result_axes), (got[0].placements, axes)
    for own, wanted in zip(got, outcome(tensors, None), strict=True):
        margin = 0 if exact else 1e-5 * wanted.abs().max().item()
        torch.testing.assert_close(own.full_tensor(), wanted, rtol=0, atol=margin)


def check_losses(mesh):
    ctc, rnnt, rest = ragged_batch("loss_ctc"), ragged_batch("loss_rnnt"), [None] * (mesh.ndim - 1)
    lone = ragged_batch("loss_ctc", samples=1)
    forms = [(ops.loss_ctc, ctc, 1, {}), (ops.loss_ctc, ctc.batch_major(), 0, {"time_major": False})]
    forms += [(ops.loss_ctc, lone, 1, {}), (ops.loss_ctc, ctc.concatenated(), 1, {}), (ops.loss_rnnt, rnnt, 0, {})]
    for (loss, batch, axis, options), reduction in itertools.product(forms, REDUCTIONS):
        options = options | {"blank": 0, "reduction": reduction}

        def function(*tensors, loss=loss, options=options):
            return loss(*tensors, **options)

        splits = batch.targets.ndim == 2
        result = [(0 if reduction == "none" else SUM) if splits else None] * mesh.ndim
        for integers in ([0, *rest], None):
            axes = [[axis] * mesh.ndim, *[integers] * 3]
            check_function(mesh, function, batch.on(LOCAL), axes, result, 0 if splits else None)


def check_cross_entropy(mesh):
    """A split vocabulary costs forward one gather of four numbers a row, and its gradients stay split."""
    targets, rest = torch.randint(12, SHAPE[:2]).index_fill_(1, torch.tensor(3), -100), [None] * (mesh.ndim - 1)
    logits, x, weight, bias = (torch.randn(shape, requires_grad=True) for shape in [SHAPE, (5, 7, 4), (12, 4), (12,)])
    for reduction in REDUCTIONS:
        options = {"reduction": reduction, "label_smoothing": 0.1, "softcap": 3.0, "z_loss": 0.01}
        plain = functools.partial(ops.cross_entropy, **options)
        linear = functools.partial(ops.linear_cross_entropy, max_extra_bytes=400, **options)
        others = [0] * (mesh.ndim - 1)  # any other dimension of the mesh splits the samples
        kept = [0 if reduction == "none" else SUM] * mesh.ndim if reduction != "mean" else None
        count = {"count": None if reduction == "mean" else 0}
        check_function(mesh, plain, [logits, targets], [[0] * mesh.ndim, None], kept, **count)
        tensors, whole = [x, weight, targets, bias], [None] * mesh.ndim
        check_function(mesh, linear, tensors, [[0] * mesh.ndim, whole, [0, *rest], whole], kept, **count)

        kept, count = kept and [None, *kept[1:]], {"count": None if reduction == "mean" else 1}
        check_function(mesh, plain, [logits, targets], [[2, *others], None], kept, **count)
        check_function(mesh, linear, tensors, [[None, *others], [0, *rest], None, [0, *rest]], kept, **count)
        check_function(mesh, linear, tensors, [[1, *others], [0, *rest], None, whole], kept, count=None)
    lone = [x, weight[:1].detach().requires_grad_(), targets * 0]  # a rank has no class
    axes = [[None] * mesh.ndim, [0] * mesh.ndim, None]
    check_function(mesh, functools.partial(ops.linear_cross_entropy, z_loss=1.0), lone, axes, None, count=None)
    split = spread(logits, mesh, [2] * mesh.ndim)
    loss = ops.cross_entropy(split, targets)
    with collectives(0):
        assert torch.autograd.grad(loss, split)[0].placements == split.placements


def check_einsum(mesh, problem, axes, result_axes=None):
    operands = [torch.tensor(values, dtype=torch.float32, requires_grad=True) for values in problem.operands()]
    tensors = [spread(x, mesh, own) for x, own in zip(operands, axes, strict=True)]
    with collectives(result_axes and 0):
        y = ops.einsum(problem.equation, *tensors)
    assert result_axes is None or y.placements == placements(result_axes)
    grads = torch.autograd.grad(y, tensors, spread(torch.tensor(problem.incoming()).float(), mesh, [None] * mesh.ndim))
    for got, wanted in zip([y, *grads], [problem.result(problem.operands()), *problem.gradients()], strict=True):
        np.testing.assert_array_equal(got.full_tensor().detach(), np.float32(wanted), f"{problem}, {axes}", strict=True)


SCORES = einsum.with_extents("bqhd,bkhd->bhqk", q=3, k=5, h=3, d=5)


def check_einsums_and_permutes(mesh):
    for problem, axis in itertools.product([*einsum.NOTATION, *einsum.EMPTY], range(2)):
        check_einsum(mesh, problem, [[axis if axis < len(shape) else None] for shape in problem.shapes])
    for left, right, result in [(0, 0, 0), (2, 2, 1), (1, None, 2), (None, 1, 3), (3, 3, SUM), (3, None, SUM)]:
        check_einsum(mesh, SCORES, [[left], [right]], [result])
    check_einsum(mesh, SCORES, [[SUM], [0]])
    x = torch.randn(SHAPE, requires_grad=True)
    for axis, order in itertools.product(range(3), itertools.permutations(range(3))):
        check_function(mesh, lambda x, dims=order: ops.permute(x, dims), [x], [[axis]], [order.index(axis)], exact=True)


def check_convolutions(mesh):
    for axis, data_format, trains in itertools.product((0, 1, 3), ("NHWC", "NCHW"), (False, True)):
        case = conv.CONV.case(conv.Problem(3, 6, 4, 8, 3, 2, "same"), data_format=data_format, act="tanh")
        tensors = [LOCAL.tensor(case.tensors[name], trains) for name in ("x", "weight", "bias", "residual")]

        def function(x, weight, bias, residual, case=case):
            return ops.conv2d_bias_act(x, weight, bias, residual=residual, **case.options)

        result = [None if axis else 0]
        check_function(mesh, function, tensors, [[axis], [None], [None], result], result, int(axis > 0))


def check_quantised_ops(mesh):
    w1, w2 = Experts.random((3, 64, 64), 4, 32, True, True).packed(LOCAL), Experts.random((3, 64, 32)).packed(LOCAL)
    x, weights, ids = torch.randn(5, 64), torch.randn(5, 2), torch.randint(-1, 3, (5, 2))
    operands = x, torch.randint(-128, 128, (64, 7), dtype=torch.int8), torch.randn(7), torch.randn(7)

    def dense(x, b, scale, bias):
        a, scale_a = ops.quantize_per_token(x)
        return ops.gemm_w8a8(a, b, scale_a, scale, out_dtype=torch.float32, bias=bias)

    check_function(mesh, dense, operands, [[0], None, None, None], [0])
    check_function(mesh, dense, operands, [[None], [1], [0], [0]], [1])
    check_function(mesh, dense, operands, [[1], [0], None, None], [None], count=2)
    for experts, bits in [(w1, 16), (w1, 8), (Experts.random((3, 7, 64), 8).packed(LOCAL), 8)]:
        check_function(mesh, ops.nn.MoEGemm(experts, bits), (x, ids, weights), [[0]] * 3, [0])
    check_function(mesh, ops.nn.FusedExperts(w1, w2), (x, weights, ids), [[0], None, [0]], [0])
    check_function(mesh, ops.nn.W8A8Linear.from_float(torch.nn.Linear(64, 7)), [torch.randn(6, 3, 64)], [[0]], [0])


def dropped(x):
    return ops.rn_add_dropout(x, x * 0, p=0.5, return_sum=True)[1]


def check_drawn_masks(mesh, layouts, function=dropped, reference=dropped):
    """The ranks' generators differ, and each element of each part must have the mask that the first rank's gives."""
    ones = torch.ones(5, 7, 40, requires_grad=True)
    torch.manual_seed(0)
    wanted = reference(ones).detach()
    for axes in layouts:
        torch.manual_seed(dist.get_rank())
        x = spread(ones, mesh, axes)
        y = function(x)
        y.backward(spread(ones.detach(), mesh, [1] * mesh.ndim))
        assert y.placements == x.placements
        for got in (y, x.grad):
            assert torch.equal(got.to_local(), spread(wanted, mesh, axes).to_local()), axes
    torch.manual_seed(0)


def check_compiled(mesh):
    def compiled(function, backend="aot_eager", **options):
        return torch.compile(function, fullgraph=True, backend=backend, **options)

    def fixed(x):
        return ops.add_dropout(x, x * 0, p=0.5, seed=3)

    check_drawn_masks(mesh, [[0], [None]], compiled(dropped))
    check_drawn_masks(mesh, [[0]], compiled(fixed, dynamic=True), fixed)

    def block(x, weight, bias):
        y = ops.ln_dropout(ops.einsum("bsi,io->bso", x, weight), None, bias, p=0.3, seed=1)
        return ops.scale_mask_softmax_dropout(y, causal=True, p=0.2, seed=2)

    tensors = [torch.randn(shape, requires_grad=True) for shape in (SHAPE, (12, 9), (9,))]
    check_function(mesh, compiled(block), tensors, [[1], [None], [None]], [1], count=None)
    check_running_statistics(mesh, compiled)

    def losses(x, weight, targets):
        logits = ops.einsum("bsi,oi->bso", x, weight)
        return ops.cross_entropy(logits, targets) + ops.linear_cross_entropy(x, weight, targets)

    tensors = tensors[0], torch.randn(9, 12, requires_grad=True), torch.randint(9, SHAPE[:2])
    check_function(mesh, compiled(losses), tensors, [[None], [0], [None]], [None], count=None)


def check_running_statistics(mesh, prepare=lambda function: function):
    x, function = torch.randn(5, 3, 4, 2).contiguous(memory_format=torch.channels_last), prepare(ops.bn_relu)
    wanted = torch.zeros(3), torch.ones(3)
    mean, variance = spread(wanted[0], mesh, [None]), wanted[1].clone()  # a plain one counts as replicated
    y = function(spread(x, mesh, [0]), mean, variance, training=True).full_tensor()
    torch.testing.assert_close(y, ops.bn_relu(x, *wanted, training=True))
    torch.testing.assert_close((mean.to_local(), variance), wanted)


def check_modes(mesh):
    x, weight = torch.randn(SHAPE, requires_grad=True), torch.randn(12, 8, requires_grad=True)

    @torch.autocast("cpu")
    def narrow(x, weight):
        return ops.softmax(ops.einsum("bsi,io->bso", x, weight))

    with torch.inference_mode():
        check_function(mesh, narrow, [x.detach(), weight.detach()], [[1], [None]], [1], exact=True)

    def merged(x):
        """Each rank's rows are then scattered over the axis, and have no one offset."""
        return ops.ln_dropout(x.view(-1, 12), p=0.5, seed=1)

    if torch.__version__ >= "2.13":  # older releases refuse the view
        check_function(mesh, merged, [torch.randn(3, 4, 12)], [[1]], [None], count=1, exact=True)


def check_refusals(mesh):
    x, row = spread(torch.ones(4, 2), mesh, [0]), torch.ones(2)
    with collectives(0):
        for axis in (0, SUM):
            with pytest.raises(ValueError, match="running_mean is updated in place, so it must be replicated"):
                ops.bn_relu(x, spread(row, mesh, [axis]), None, training=True)
        with pytest.raises(TypeError, match="layernorm: weight must be a DTensor"):
            ops.layernorm(x, row)
        with pytest.raises(TypeError, match="layernorm: x must be a DTensor"):
            ops.layernorm(torch.ones(4, 2), spread(row, mesh, [0]))
        with pytest.raises(TypeError, match="einsum: operand 0 must be a DTensor"):
            ops.einsum("j,ij", row, x)
        with pytest.raises(TypeError, match="layernorm: eps must be a number"):
            ops.layernorm(x, eps="small")
        with pytest.raises(ValueError, match=r"residual must .*\[3, 2\]"):  # the first rank's parts would agree
            ops.add_dropout(x, spread(torch.ones(3, 2), mesh, [0]), p=0.5)
    elsewhere = DTensor.from_local(row, DeviceMesh("cpu", [0]))
    with pytest.raises(ValueError, match="weight must be on the same device mesh"):
        ops.rmsnorm(x, elsewhere)
    if dist.get_rank() == 1:
        with pytest.raises(ValueError, match="this rank must be in the DTensors' device mesh"):
            ops.rmsnorm(elsewhere)


def on_a_line(mesh):
    torch.manual_seed(0)
    check_compiled(mesh)  # first, so that a trace is what meets the first DTensor
    check_ops(mesh, [((axis,), None) for axis in (0, 1, 2, None, SUM)] + [((0,), (1,)), ((1,), (SUM,))])
    check_ops(mesh, [((0,), None)], shape=(1, 7, 12))  # one rank has nothing
    check_blocks(mesh)
    check_all_attention(mesh)
    check_rope_and_lora(mesh)
    check_losses(mesh)
    check_cross_entropy(mesh)
    check_einsums_and_permutes(mesh)
    check_convolutions(mesh)
    check_quantised_ops(mesh)
    check_drawn_masks(mesh, [[0], [1], [None]])
    check_drawn_masks(mesh, [[0]], lambda x: checkpoint(dropped, x, use_reentrant=False))
    check_running_statistics(mesh)
    check_modes(mesh)
    check_refusals(mesh)


def on_a_grid(mesh):
    torch.manual_seed(0)
    check_ops(mesh, [((0, 1), None), ((0, 0), None), ((SUM, 2), (0, 1))])
    check_attention(mesh, grouped(6, 2), "BH")
    check_attention(mesh, grouped(8, 4), "HH")
    check_attention(mesh, grouped(4, 2), "HH", kept="H-")  # two groups cannot make four parts
    check_losses(mesh)
    check_cross_entropy(mesh)
    check_einsum(mesh, SCORES, [[3, 2], [3, 2]], [SUM, 1])
    check_drawn_masks(mesh, [[0, 1], [None, 0], [1, 1]])
