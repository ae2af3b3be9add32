"""The manual's snippets run, and its relative links resolve.

Each page's `python` and `sh` blocks run in order in a temporary directory of demo files. A
block after `<!-- needs: ... -->` is skipped. A Python block that starts with `# name.py` is
also saved under that name, for later blocks to use.
"""

import csv
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

import numpy as np
import onnx
import pytest
from markdown_it import MarkdownIt
from PIL import Image
from typer.testing import CliRunner

from pinprick import demo
from pinprick.cli import app

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
MANUAL = [README, *sorted(ROOT.glob("docs/*.md"))]
SETUP_COMMAND = re.compile(
    r"^.*(git clone|-m venv|bin/activate|pip install|pytest|\.ci/run).*$", re.M
)
SHELL_SYNTAX = re.compile(r"[|&;<>$`*~]")
PHOTO_COUNT = 40


def parse_page(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def find_runnable_blocks(page):
    tokens = parse_page(page)
    return [
        token
        for previous, token in zip([None, *tokens], tokens, strict=False)
        if token.type == "fence"
        and token.info.strip() in ("python", "sh")
        and not (previous and previous.type == "html_block" and "<!-- needs:" in previous.content)
    ]


@pytest.fixture(scope="module")
def demo_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("demo_files")
    shutil.copy(demo.MODEL, directory)
    shutil.copy(demo.IMAGES, directory)
    metadata = {entry.key: entry.value for entry in onnx.load(demo.MODEL).metadata_props}
    classes = json.loads(metadata["classes"])
    (directory / "classes.txt").write_text("\n".join(classes) + "\n")
    with np.load(demo.IMAGES) as data, (directory / "labels.csv").open("w", newline="") as table:
        writer = csv.writer(table)
        writer.writerow(["file", "label"])
        for index, image in enumerate(data["images"][:PHOTO_COUNT]):
            name = classes[data["labels"][index]]
            file = f"photos/{name}/{index:03}.png"
            (directory / file).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(directory / file)
            writer.writerow([file, name])
    return directory


@pytest.fixture
def working_directory(demo_files, tmp_path, monkeypatch):
    shutil.copytree(demo_files, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("MPLBACKEND", "agg")
    yield
    # Another page may write a module of the same name.
    for file in tmp_path.glob("*.py"):
        if getattr(sys.modules.get(file.stem), "__file__", None) == str(file):
            del sys.modules[file.stem]


def run_python(block, page, namespace):
    if file_name_match := re.match(r"# (\w+\.py)\n", block.content):
        Path(file_name_match[1]).write_text(block.content, encoding="utf-8")
    # Padding makes a traceback point at the right line of the page.
    exec(compile("\n" * (block.map[0] + 1) + block.content, page, "exec"), namespace)


def run_shell(script):
    assert not SETUP_COMMAND.search(script), (
        f"Mark setup commands with <!-- needs: ... -->\n{script}"
    )
    lines = [line for line in script.replace("\\\n", "").splitlines() if line.strip()]
    if SHELL_SYNTAX.search(script) or not all(line.startswith("pinprick ") for line in lines):
        process = subprocess.run(["bash", "-ec", script], capture_output=True, text=True)
        assert process.returncode == 0, f"{script}\n{process.stdout}{process.stderr}"
        return
    # In this process, which saves a second of imports per command.
    for line in lines:
        invocation = CliRunner().invoke(
            app, shlex.split(line, comments=True)[1:], catch_exceptions=False
        )
        assert invocation.exit_code == 0, f"{line}\n{invocation.output}"


@pytest.mark.parametrize(
    "page", [p for p in MANUAL if find_runnable_blocks(p)], ids=lambda p: p.name
)
def test_snippets_run(page, working_directory):
    namespace = {"__name__": "__main__"}
    for block in find_runnable_blocks(page):
        if block.info.strip() == "python":
            run_python(block, page, namespace)
        elif page == README:
            run_shell(SETUP_COMMAND.sub("", block.content).replace("tools/uv run ", ""))
        else:
            run_shell(block.content)


def iter_links(page):
    for token in parse_page(page):
        for child in token.children or []:
            if url := child.attrGet("href") or child.attrGet("src"):
                yield urlsplit(url)


def get_anchors(page):
    tokens = parse_page(page)
    titles = (tokens[i + 1].content for i, t in enumerate(tokens) if t.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def is_link_valid(page, link):
    target = page.parent / unquote(link.path) if link.path else page
    if not target.exists():
        return False
    return (
        not link.fragment or target.suffix != ".md" or unquote(link.fragment) in get_anchors(target)
    )


@pytest.mark.parametrize("page", sorted({*MANUAL, *ROOT.glob("*.md")}), ids=lambda p: p.name)
def test_relative_links_resolve(page):
    relative = [link for link in iter_links(page) if not link.scheme]
    assert [link.geturl() for link in relative if not is_link_valid(page, link)] == []
