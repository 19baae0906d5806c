"""Every example runs: the scripts, and the Python blocks of each page in order."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))
    if "```python" in page.read_text()
]


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda path: path.name)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = BLOCK.findall(page.read_text())
    assert blocks
    exec(compile("\n".join(blocks), str(page), "exec"), {})


def test_the_demo_prints_good_results(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples/demo.py"), run_name="__main__")
    kept, accuracy, recall = map(float, re.findall(r"([\d.]+)%", capsys.readouterr().out))
    assert kept > 80
    assert accuracy > 92
    assert recall > 40
    assert (tmp_path / "figures/clusters.png").stat().st_size > 10_000


def test_the_api_reference_is_that_of_the_docstrings():
    built = runpy.run_path(str(ROOT / "docs/build_api.py"))["page"]()
    assert built == (ROOT / "docs/api.md").read_text(), "run python docs/build_api.py"


def test_links_lead_somewhere():
    for page in ROOT / "README.md", *ROOT.glob("docs/*.md"):
        for target in re.findall(r"\]\(([\w./-]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
