"""Reads shapes and names on the command line in the ways that people write them."""

import argparse
import re
from collections.abc import Sequence

from lightop._builder.adapter import FRAMEWORKS
from lightop._core.abi import DEVICES

_CHOICES = {"--framework": FRAMEWORKS, "--device": DEVICES, "--dtype": ("float32", "float16", "bfloat16")}
_SEPARATOR = r"\s*[x\u00d7*,]\s*"
_OTHER_NAMES = {
    **dict.fromkeys(("fp32", "f32", "float"), "float32"),
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    "bf16": "bfloat16",
    **dict.fromkeys(("gpu", "gpu:0", "cuda:0"), "cuda"),
    "pytorch": "torch",
    "paddlepaddle": "paddle",
}


def name(text: str) -> str:
    """lightop's own spelling of an op, a dtype, a device or a framework."""
    word = re.sub(r"^(torch|paddle|oneflow)\.", "", text.strip().lower()).replace("-", "_")
    return _OTHER_NAMES.get(word, word)


def add_choice(parser: argparse._ActionsContainer, option: str, help: str = "", default: str | None = None) -> None:
    parser.add_argument(option, type=name, choices=_CHOICES[option], default=default, help=help)


def extents(text: str) -> tuple[int, ...] | None:
    """Those of "16x4096", "16 X 4096" or "[16, 4096]". None if it is no shape."""
    inner = text.strip().lower().strip("()[]").strip().removesuffix(",")
    parts = re.split(rf"{_SEPARATOR}|\s+", inner)
    if not all(part.isdecimal() for part in parts):
        return None
    if "," in inner and (re.search(r"[x\u00d7*]", inner) or re.search(r",0\d", inner)):
        raise ValueError(f"a comma in {text!r} may mark thousands or part two extents; write it as in 8x1536")
    return tuple(map(int, parts))


def shape_texts(words: Sequence[str]) -> list[str]:
    """One for each shape. The shell cuts "[8, 512]" and "8 x 512" at their spaces, and this joins them again."""
    texts: list[str] = []
    for word in words:
        is_cut = texts and (re.search(rf"{_SEPARATOR}$", texts[-1], re.I) or re.match(_SEPARATOR, word, re.I))
        if is_cut and not re.search(r"[)\]]|[x\u00d7*].*,$", texts[-1], re.I):
            texts[-1] += word
        else:
            texts.append(word)
    return [text.removesuffix(",") for text in texts]
