"""Runs every example, and every Python block of the README and docs/, as a reader would."""

import importlib.util
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import modelbuilder as mb

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
# What a file needs beyond the dev extra. CI has them all.
NEEDS = {
    "chat.py": ["huggingface_hub", "safetensors", "tokenizers"],
    "gpu.md": ["jax", "wgpu"],
    "gpu_layer.py": ["wgpu"],
    "sentence_embeddings.py": ["huggingface_hub", "safetensors", "tokenizers"],
}


def name_of(path):
    return path.name


def script_of(page):
    """The page's blocks as one program, with each line where it is on the page."""
    text, lines = page.read_text(), []
    for block in BLOCK.finditer(text):
        lines += [""] * (text.count("\n", 0, block.start(2)) - len(lines))
        lines += [line.removeprefix(block[1]) for line in block[2].splitlines()]
    return "\n".join(lines)


def run(script, folder, needs):
    if missing := [name for name in needs if not importlib.util.find_spec(name)]:
        pytest.skip(f"needs {', '.join(missing)}")
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, script]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("page", [page for page in PAGES if script_of(page)], ids=name_of)
def test_blocks_run(page, tmp_path):
    script = tmp_path / f"page_{page.stem}.py"
    script.write_text(script_of(page))
    run(script, tmp_path, NEEDS.get(page.name, []))


@pytest.mark.slow
@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/[!_]*.py")), ids=name_of)
def test_examples_run(example, tmp_path):
    assert run(example, tmp_path, NEEDS.get(example.name, []))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / (file or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def test_the_reference_has_every_public_name():
    public = [getattr(mb, name) for name in mb.__all__]
    names = [*mb.__all__, *(name for x in public if inspect.ismodule(x) for name in x.__all__)]
    for owner in (mb.Kernel, mb.Compiled, mb.ModelBuilder, mb.ModelRunner):
        names += [name for name in vars(owner) if not name.startswith("_")]
    quoted = " ".join(re.findall(r"`([^`\n]+)`", (ROOT / "docs/api.md").read_text()))
    assert set(names) - set(re.findall(r"\w+", quoted)) == set()


@pytest.mark.parametrize("page", ["architecture.md", "contributing.md"])
def test_the_files_that_a_guide_names_exist(page):
    named = re.findall(r"`(\w+/[\w/]*(?:\.py)?)`", (ROOT / "docs" / page).read_text())
    assert len(named) > 10
    roots = ROOT, ROOT / "modelbuilder"
    assert not [path for path in named if not any((root / path).exists() for root in roots)]
