"""The manual's Python examples run, its links resolve, and its generated parts are current."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
# A fence marked python3 needs another package or a pretrained model, so it is not run here.
EXAMPLES = [code for page in PAGES for kind, code in FENCE.findall(page.read_text()) if kind in ("py", "python")]


def needs(code):
    """What runs an example: two ranks, a framework, or None for any."""
    if "init_device_mesh" in code:
        return "ranks"
    named = re.search(r"^(?:import|from) (?:lightop\.)?(torch|paddle|oneflow)\b", code, re.MULTILINE)
    return named and named[1]


@pytest.mark.cpu
def test_examples(eager_framework):
    own = [code for code in EXAMPLES if needs(code) == eager_framework.framework]
    assert own
    for code in own:
        names = {}
        exec(code, names)
        assert np.isfinite(eager_framework.array(names["y"]).values).all()


def test_examples_without_a_framework():
    for code in EXAMPLES:
        if needs(code) is None:
            exec(code, {})


@pytest.mark.cpu
def test_examples_on_two_ranks(pytorch, tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    (code,) = (code for code in EXAMPLES if needs(code) == "ranks")
    join = "import torch; torch.distributed.init_process_group('gloo', 'file://{}', rank={}, world_size=2)\n"
    scripts = [join.format(tmp_path / "store", rank) + code for rank in range(2)]
    ranks = [subprocess.Popen([sys.executable, "-c", script], env=environment) for script in scripts]
    try:
        assert [rank.wait(timeout=200) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def prose(page):
    return FENCE.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Each relative link's file and anchor."""
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    parts = [target.partition("#") for target in targets if "://" not in target]
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in parts]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    assert [file for file, _ in links(page) if not file.exists()] == []
    assert [(file.name, anchor) for file, anchor in links(page) if anchor and anchor not in anchors(file)] == []


def test_the_readme_lists_every_page():
    assert {page.resolve() for page in PAGES[1:]} <= {file for file, _ in links(PAGES[0])}


@pytest.mark.parametrize(
    ("script", "file"),
    [
        ("scripts/operator_reference.py", "docs/reference.md"),
        ("scripts/support_matrix.py", "docs/support.md"),
        ("benchmarks/chart.py", "docs/speed.svg"),
        ("benchmarks/architectures_page.py", "docs/architectures.md"),
    ],
)
def test_generated_files_are_current(script, file):
    assert (ROOT / file).read_text() == runpy.run_path(str(ROOT / script))["contents"](), f"run {script}"


def test_the_type_stubs_are_current():
    for path, text in runpy.run_path(str(ROOT / "scripts/type_stubs.py"))["contents"]().items():
        assert path.read_text() == text, "run make generate"


def test_the_build_needs_the_standard_library_alone(tmp_path):
    command = [sys.executable, "-S", "-m", "lightop._builder.codegen.core", tmp_path]
    subprocess.run(command, cwd=ROOT / "python", check=True)
    assert (tmp_path / "ops.cpp").exists()
