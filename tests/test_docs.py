"""The manual's Python samples run, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def samples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def sample_cases():
    for page in PAGES:
        if code := "".join(samples(page)):
            slow = "megatron.core" in code
            yield pytest.param(code, id=page.name, marks=[pytest.mark.exhaustive] * slow)


@pytest.mark.parametrize("code", list(sample_cases()))
def test_samples(code):
    """A page's samples run in order as one program, in a process of its own, since some patch other libraries."""
    environment = {**os.environ, "PYTHONPATH": str(ROOT / "tests")}
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, env=environment, capture_output=True, text=True, check=False
    )
    if done.returncode and (lacking := re.search(r"No module named '(megatron|transformers)'", done.stderr)):
        pytest.skip(f"a sample needs what is not here: {lacking[0]}")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], anchor
