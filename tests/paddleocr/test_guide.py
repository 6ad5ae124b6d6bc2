"""The code of docs/paddleocr.md runs on the real PaddleOCR, and reads what stock Paddle reads.

`make test-paddleocr` installs that package and runs this. A plain `pytest` leaves it out.
"""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

from tests import ROOT, SHARED
from tests.package.test_docs import FENCE

MODELS = SHARED / "cases" / "paddle_models"
((_, SCRIPT),) = FENCE.findall((ROOT / "docs/paddleocr.md").read_text())
STOCK = SCRIPT.replace("with lightop.paddle.enabled():", "if True:")
# The recogniser's 18,385 classes are these, a blank and a space.
CHARACTERS = [chr(0x4E00 + index) for index in range(18383)]
RECOGNISER_SETTINGS = {
    "Global": {"model_name": "PP-OCRv5_mobile_rec"},
    "PreProcess": {"transform_ops": [{"RecResizeImg": {"image_shape": [3, 48, 320]}}]},
    "PostProcess": {"name": "CTCLabelDecode", "character_dict": CHARACTERS},
}

pytestmark = pytest.mark.skipif(not MODELS.is_dir(), reason=f"the real models are not in {MODELS}")


@pytest.fixture(autouse=True)
def the_guides_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PADDLE_PDX_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("PADDLE_PDX_DISABLE_MODEL_SOURCE_CHECK", "True")
    for kind in ("det", "rec"):
        with tarfile.open(MODELS / f"ocr_{kind}.tar.xz") as archive:
            archive.extractall(filter="data")
        Path(f"ocr_{kind}").rename(f"PP-OCRv5_mobile_{kind}_infer")
    Path("PP-OCRv5_mobile_rec_infer/inference.yml").write_text(json.dumps(RECOGNISER_SETTINGS))
    page = Image.new("RGB", (320, 192), "white")
    ImageDraw.Draw(page).text((16, 16), "The office opens\nat nine and\ncloses at five.", "black", font_size=36)
    page.save("page.png")


def read(script):
    exec(script, names := {})
    return names["page"]


def test_it_reads_what_stock_paddle_reads():
    ours, stock = read(SCRIPT), read(STOCK.replace("PaddleOCR(", "PaddleOCR(enable_mkldnn=False,"))
    assert any(stock["rec_texts"])
    assert ours["rec_texts"] == stock["rec_texts"]
    np.testing.assert_array_equal(ours["rec_boxes"], stock["rec_boxes"])
    np.testing.assert_allclose(ours["rec_scores"], stock["rec_scores"], rtol=1e-3)


def test_stock_paddle_fails_with_onednn():
    """As the guide says. So the run above did have lightop's passes."""
    with pytest.raises(NotImplementedError, match="onednn"):
        read(STOCK)
