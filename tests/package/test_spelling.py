"""The commands take shapes and names as people write them."""

import shlex

import pytest

from lightop._tools import cli


@pytest.mark.parametrize(
    "typed",
    ["16X4096", "16\u00d74096", "'16*4096'", "16 x 4096", "16, 4096", "[16, 4096]", "'(16, 4096)'", "'16 4096'"],
)
def test_one_shape(typed):
    assert cli.parse_shapes(shlex.split(typed)) == [(16, 4096)]


@pytest.mark.parametrize("typed", ["8x512, 4x96", "[8, 512], [4, 96]", "8 X 512 4 X 96", "8,512 4,96"])
def test_two_shapes(typed):
    assert cli.parse_shapes(shlex.split(typed)) == [(8, 512), (4, 96)]


@pytest.mark.parametrize("typed", ["8x1,536", "4,096", "8x512,4x96"])
def test_a_comma_that_may_mark_thousands_is_refused(typed):
    with pytest.raises(ValueError, match="may mark thousands"):
        cli.parse_shapes([typed])


def test_an_einsums_shapes(capsys):
    for shapes in ("8x64 64 scalar", "[8, 64] (64,) ()", "8X64 64 Scalar"):
        assert cli.main(["explain", "ik,k,->i", *shapes.split()]) == 0
    first, *others = capsys.readouterr().out.split("ik,k,->i")[1:]
    assert others == [first, first]


@pytest.mark.parametrize("command", ["bench", "check", "tune", "explain model"])
@pytest.mark.parametrize(
    ("typed", "meant"),
    [("BF16 GPU", "bfloat16 cuda"), ("torch.float16 cuda:0", "float16 cuda"), ("Float32 CPU", "float32 cpu")],
)
def test_dtypes_and_devices(command, typed, meant):
    dtype, device = typed.split()
    arguments = cli._parser().parse_args([*command.split(), "--dtype", dtype, "--device", device])
    assert [arguments.dtype, arguments.device] == meant.split()


def test_ops_and_frameworks():
    arguments = cli._parser().parse_args(["bench", "RMSNorm", "bias-gelu", "--framework", "PyTorch"])
    assert (arguments.ops, arguments.framework) == (["rmsnorm", "bias_gelu"], "torch")
