"""The manual's Python examples run."""

import re
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.cpu
def test_examples(eager_framework):
    pages = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    examples = [code for page in pages for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)]
    own = [code for code in examples if f"import lightop.{eager_framework.framework}\n" in code]
    assert own
    for code in own:
        names = {}
        exec(code, names)
        assert np.isfinite(eager_framework.array(names["y"]).values).all()
