"""Checks the rewrites for a GPU on a CPU. It replaces the teller, so it needs a process of its own.

Usage: gpu_stand_in.py FOLDER
"""

import contextlib
import ctypes
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import paddle
from paddle.nn import functional as F

from lightop._builder.adapter import find_compiler, package_folder
from lightop._builder.adapter.recipes import paddle_recipe
from lightop._core import abi

# Each pass of the stand-in, the dtype that the fused ops should get, and the spacing of its numbers.
PRECISIONS = [
    ("as_if_on_gpu", "f16", 2**-10),
    ("as_if_on_gpu_float16", "f16", 2**-10),
    ("as_if_on_gpu_bfloat16", "bf16", 2**-7),
]
OURS = "lightop_conv_pass lightop_row_pass lightop_layout_pass"
ROUNDINGS = 7  # of the input, and of each convolution's weight and result


def load_stand_in(folder):
    recipe, library = paddle_recipe(package_folder("paddle")), folder / "stand_in.so"
    flags = [*recipe.flags, f"-I{abi.LIBRARY_FOLDER}", *(f"-isystem{path}" for path in recipe.include_folders)]
    links = [flag for path in recipe.libraries for flag in (f"-L{path.parent}", f"-l:{path.name}")]
    source = Path(__file__).with_suffix(".cpp")
    subprocess.run([*find_compiler(), "-shared", "-fPIC", *flags, source, "-o", library, *links], check=True)
    ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)


def operand_types(inference, folder, name):
    """For each op of that name, the dtype and shape of each operand that it has."""
    ops = inference.saved_ops(folder / "_optimized.json")
    results = [result for op in ops for result in (op["O"] if isinstance(op["O"], list) else [op["O"]])]
    tensors = {result["%"]: result["TT"]["D"] for result in results if result["TT"]["#"] == "0.t_dtensor"}
    return [
        [(tensors[i["%"]][0]["#"].removeprefix("0.t_"), tensors[i["%"]][1]) for i in op["I"] if i["%"] in tensors]
        for op in ops
        if op["#"].endswith(name)
    ]


def as_if_on_gpu(name, passes):
    os.environ["GPU_PASSES"] = passes
    return lambda config: config.enable_custom_passes([name], True)


def check_convolutions(inference, folder):
    def body(net, x):
        y = F.relu(net.norm(net.first(x)))
        y = F.max_pool2d(F.silu(net.second(y) + y), 2)
        y = F.interpolate(F.channel_shuffle(y, 2), scale_factor=2) - y.mean([2, 3], keepdim=True)
        return net.second(paddle.concat(paddle.split(y, [3, 5], 1)[::-1], 1))

    net = inference.Net(body, first=inference.conv(), norm=inference.batch_norm(), second=inference.conv())
    x = inference.random(2, 8, 6, 6)
    (expected,) = inference.eagerly(net, x)
    prefix = inference.export(net, folder / "model", [None, 8, 6, 6])
    for name, dtype, spacing in PRECISIONS:
        predictor, ops = inference.optimised(prefix, onednn=False, switch=as_if_on_gpu(name, OURS))
        image, weight, bias = (dtype, [-1, 6, 6, 8]), (dtype, [8, 3, 3, 8, 1]), ("f32", [8])
        plain = [image, weight, bias]
        assert operand_types(inference, folder, "conv2d_packed") == [plain, [*plain, image], plain], name
        assert ops["transpose"] == 2, ops
        assert not any(op.startswith("nhwc_") for op in ops), ops  # those are the CPU's
        if name == "as_if_on_gpu":
            assert ops["cast"] == 3 + 4, ops  # the weights, and around the first two convolutions and the last
        (y,) = inference.predict(predictor, x)
        assert y.dtype == np.float32
        np.testing.assert_allclose(y, expected, rtol=0, atol=ROUNDINGS * spacing / 2 * np.abs(expected).max())


def check_that_paddles_fusions_stay(inference, folder):
    def body(net, x, mask):
        return F.log_softmax(net.encoder(x, mask))

    layer = paddle.nn.TransformerEncoderLayer(128, 2, 256, activation="gelu")
    net = inference.Net(body, encoder=paddle.nn.TransformerEncoder(layer, 2))
    prefix = inference.export(net, folder / "model", [None, 16, 128], [None, 2, 16, 16])

    def ops_after(passes):
        (folder / "_optimized.json").unlink()
        # The program is saved before Paddle finds that it has no CPU kernels for its fused ops.
        with contextlib.suppress(RuntimeError, NotImplementedError):
            inference.optimised(prefix, onednn=False, switch=as_if_on_gpu("as_if_on_gpu", passes))
        return inference.count_ops(folder / "_optimized.json")

    stock, ours = ops_after("built_in"), ops_after(f"{OURS} built_in")
    fusions = {name: count for name, count in stock.items() if name.startswith(("multihead", "fused"))}
    assert fusions["multihead_matmul"] == 2, stock
    assert {name: ours[name] for name in fusions} == fusions, ours
    assert len(operand_types(inference, folder, "lightop_log_softmax")) == 1, ours


def check_exported_ops(inference, folder):
    """A model that was exported in float32 with lightop's ops, and meets no switch."""
    import lightop.paddle as ops

    def body(net, x):
        y = ops.attention(x, x, x, layout="BSHD", bias=net.mask)
        y = ops.rn_add_dropout(y, x, net.gain, p=0.0, out_dtype=paddle.float32)
        y = ops.swiglu(y, x)
        return net.norm(y) * net.gain

    norm = ops.nn.FuseBatchNormRelu2d(4)
    net = inference.Net(body, mask=inference.random(4, 4), gain=inference.random(8), norm=norm)
    x = inference.random(2, 4, 2, 8)
    (expected,) = inference.eagerly(net, x)
    prefix = inference.export(net, folder / "model", [None, 4, 2, 8])
    for name, dtype, spacing in PRECISIONS[1:]:
        switch = as_if_on_gpu(name, "lightop_gpu_pass")
        predictor, _ = inference.optimised(prefix, onednn=False, switch=switch)
        lowered = {"attention_bshd": [0, 1, 2], "rn_add_dropout": [0, 1], "swiglu": [0, 1], "bn_relu_eval": [0]}
        for op, places in lowered.items():
            (types,) = operand_types(inference, folder, op)
            assert [i for i, (given, shape) in enumerate(types) if given == dtype and shape != [0]] == places, types
        (y,) = inference.predict(predictor, x)
        np.testing.assert_allclose(y, expected, rtol=0, atol=ROUNDINGS * spacing / 2 * np.abs(expected).max())


def main(folder):
    load_stand_in(folder)
    from tests.frameworks.paddle.inference import predictors

    paddle.set_device("cpu")
    paddle.seed(0)
    for check in (check_convolutions, check_that_paddles_fusions_stay, check_exported_ops):
        check(predictors, folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
