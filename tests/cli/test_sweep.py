import json
import re
from pathlib import Path

import pytest

import pinprick

COMMAND = "sweep model.onnx images.npz --eps 8/255,32/255 --limit 12 --budget 20 --out sweep"


def test_sweep_saves_ordinary_runs_and_links_their_reports(invoke_cli):
    invocation = invoke_cli(f"{COMMAND} --access label,scores --json")
    cells = json.loads(invocation.stdout)["cells"]
    assert [(round(cell["eps"] * 255), cell["access"]) for cell in cells] == [
        (level, access) for level in (8, 32) for access in ("label", "scores")
    ]
    assert cells[-1]["images_inherited"] > 0
    assert "Resuming" not in invocation.stderr
    links = re.findall('<a href="(.*?)"', Path("sweep/report.html").read_text(encoding="utf-8"))
    saved_results = [pinprick.load(Path("sweep", link).parent) for link in links]
    assert [r.robust_accuracy for r in saved_results] == [c["robust_accuracy"] for c in cells]
    assert cells[0]["out"] in invoke_cli("report sweep", status=2).stderr


def test_capped_sweep_exits_3_and_resumes(invoke_cli):
    assert "stopped early" in invoke_cli(f"{COMMAND} --max-queries 60", status=3).stdout
    assert "Warning" not in invoke_cli(COMMAND).stdout


@pytest.mark.parametrize("arguments", ["--minimize", "--fail-under 0.4", "--access weights"])
def test_invalid_sweep_exits_2_and_saves_nothing(invoke_cli, arguments):
    invoke_cli(f"{COMMAND} {arguments}", status=2)
    assert not Path("sweep").exists()
