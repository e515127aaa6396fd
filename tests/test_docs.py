"""Test the manual's code examples, its links and the regeneration of its figures."""

import re
import shutil
import subprocess
import sys

import pytest
from support.helpers import PROJECT_DIRECTORY

PAGES = [PROJECT_DIRECTORY / "README.md", *sorted(PROJECT_DIRECTORY.glob("docs/*.md"))]


def extract_python_code(page):
    """Return the Python code blocks of a Markdown page, joined into one script."""
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))


@pytest.mark.parametrize(
    "page", list(filter(extract_python_code, PAGES)), ids=lambda page: page.name
)
def test_code_examples_run(page, tmp_path):
    (tmp_path / "page.py").write_text(extract_python_code(page), "utf-8")
    result = subprocess.run(
        [sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "ConvergenceWarning" not in result.stderr


def test_link_targets_exist():
    links = [
        (page, link)
        for page in PAGES
        for link in re.findall(r"\]\(([^)#]+)", page.read_text("utf-8"))
    ]
    assert links
    assert not [link for page, link in links if not (page.parent / link).exists()]


def test_update_figures_rewrites_the_generated_regions(tmp_path):
    shutil.copytree(PROJECT_DIRECTORY / "docs", tmp_path / "docs")
    shutil.copy(PROJECT_DIRECTORY / "README.md", tmp_path)
    run_path = PROJECT_DIRECTORY / "tests/stored/run-format-1.json"
    tool = PROJECT_DIRECTORY / "tools/update_figures.py"
    subprocess.run([sys.executable, tool, run_path, "--root", tmp_path], check=True)
    readme = (tmp_path / "README.md").read_text("utf-8")
    assert "| 200 × 3 |" in readme
    assert "| 20,000 × 20 |" not in readme
    assert "200 × 3" in (tmp_path / "docs/benchmarks.md").read_text("utf-8")
    # The saved run has no Dask measurements, so the Dask page must not change.
    expected = (PROJECT_DIRECTORY / "docs/dask.md").read_bytes()
    assert (tmp_path / "docs/dask.md").read_bytes() == expected
