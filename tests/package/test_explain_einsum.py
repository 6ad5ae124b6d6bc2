"""`lightop explain EQUATION SHAPE...`."""

import pytest

from lightop._tools.cli import main


def explained(capsys, *arguments):
    assert main(["explain", *arguments]) == 0
    return capsys.readouterr().out.splitlines()


def test_flops_and_copies(capsys):
    lines = explained(capsys, "bikc,bjkc->bijc", "2x30x40x50", "2,60,40,50")
    assert [line.split()[0] for line in lines if line.startswith(("copy", "matmul"))] == ["copy", "copy", "matmul"]
    assert any("x0[b c, i, k] @ x1[b c, j, k].T" in line for line in lines)
    assert lines[-2:] == ["FLOPs: 14,400,000", "Copies: 2, of 360,000 elements in all"]


def test_a_framework_of_dense_tensors_copies_the_result_too(capsys):
    lines = explained(capsys, "bikc,bjkc->bijc", "2x30x40x50", "2x60x40x50", "--framework", "paddle")
    assert lines[-1] == "Copies: 3, of 540,000 elements in all"


def test_vectors_scalars_and_empty_tensors(capsys):
    assert explained(capsys, "i,i,", "8", "8", "scalar")[-2:] == ["FLOPs: 17", "Copies: 0"]
    assert explained(capsys, "ij->i", "8x3")[-2] == "FLOPs: 24"
    assert explained(capsys, "ij->i", "8x0")[-2] == "FLOPs: 0"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["ik,kj->ij"], "an equation needs its operands' shapes"),
        (["ik,kj->ij", "2x3"], "the equation is for 2 operand(s), got 1"),
        (["ik,kj->ij", "2x3", "3xa"], "a shape must be extents, such as 384x128, or the word scalar; got '3xa'"),
        (["ik,k?->i", "2x3", "3x4"], "\n  ik,k?->i\n      ^\n"),
    ],
)
def test_mistakes(capsys, arguments, message):
    with pytest.raises(SystemExit) as stop:
        main(["explain", *arguments])
    assert stop.value.code == 1
    assert message in capsys.readouterr().err
