import os
import subprocess
import sys

from tests import ROOT

DEMO = ROOT / "examples" / "demo.py"


def test_the_demo_without_a_network(tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)}
    result = subprocess.run([sys.executable, DEMO], capture_output=True, text=True, env=offline, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert all(text in result.stdout for text in ("Could not load", "Swin", "UNet", "The models agree"))
