"""The arguments of `lightop tune`."""

import argparse
import logging

from lightop._tools import spelling


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "program", nargs="*", metavar="-- COMMAND", help="a command to run, whose convolutions are tuned"
    )
    parser.add_argument("-v", "--verbose", action="store_true", help="log each trial")
    one = parser.add_argument_group("or one convolution")
    one.add_argument("--input", metavar="NxHxWxC")
    one.add_argument("--weight", metavar="OxIxKHxKW", help="the groups follow from its second extent")
    one.add_argument("--stride", type=int, default=1)
    one.add_argument("--padding", type=int, default=0)
    one.add_argument("--dilation", type=int, default=1)
    one.add_argument("--residual", action="store_true")
    spelling.add_choice(one, "--device", default="cpu")
    spelling.add_choice(one, "--dtype", help="default: float16 on a GPU, else float32")
    parser.set_defaults(run=run)


def _four_extents(option: str, text: str | None) -> tuple[int, ...]:
    extents = spelling.extents(text or "") or ()
    if len(extents) != 4 or 0 in extents:
        raise ValueError(f"{option} must be four positive extents, such as 32x56x56x64; got {text!r}")
    return extents


def _described_fields(arguments: argparse.Namespace) -> dict[str, int]:
    batch, height, width, channels = _four_extents("--input", arguments.input)
    filters, depth, kernel_h, kernel_w = _four_extents("--weight", arguments.weight)
    stride, padding, dilation = arguments.stride, arguments.padding, arguments.dilation
    if channels % depth != 0:
        raise ValueError(f"the weight's {depth} input channels must divide the input's {channels}")
    if min(stride, dilation) < 1 or padding < 0:
        raise ValueError("--stride and --dilation must be at least 1, and --padding at least 0")
    spare = [size + 2 * padding - (taps - 1) * dilation - 1 for size, taps in ((height, kernel_h), (width, kernel_w))]
    if min(spare) < 0:
        raise ValueError("the kernel must fit in the padded input")
    return {
        **{"batch": batch, "height": height, "width": width, "in": channels, "out": filters},
        **{"out_height": spare[0] // stride + 1, "out_width": spare[1] // stride + 1},
        **{"kernel_h": kernel_h, "kernel_w": kernel_w, "stride_h": stride, "stride_w": stride},
        **{"pad_top": padding, "pad_left": padding, "dilation_h": dilation, "dilation_w": dilation},
        **{"groups": channels // depth, "lanes": 0, "residual": arguments.residual},
    }


def run(arguments: argparse.Namespace) -> int:
    from . import choices, tuner
    from .convolution import Problem

    if bool(arguments.program) == bool(arguments.input or arguments.weight):
        raise ValueError("give either a command after --, or --input and --weight")
    choices.logger.addHandler(logging.StreamHandler() if arguments.verbose else logging.NullHandler())
    choices.logger.setLevel(logging.INFO if arguments.verbose else logging.NOTSET)
    path = choices.default_path()
    choices.read(path)  # refuses another kind of file before any time is spent
    if arguments.program:
        problems = tuner.problems_of_command(arguments.program)
        if not problems:
            raise ValueError(f"{arguments.program[0]} ran none of lightop's convolutions, so there is nothing to tune")
    else:
        dtype = arguments.dtype or ("float16" if arguments.device == "cuda" else "float32")
        problems = [Problem(arguments.device, dtype, _described_fields(arguments))]
    tuner.tune(problems, path)
    return 0
