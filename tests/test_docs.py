"""Runs every Python block in the README and the manual, and every example in a docstring."""

import doctest
import importlib
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

import actiondist
from actiondist.distributions._distribution import ActionDistribution
from actiondist.distributions._graph_distribution import GraphDistribution
from actiondist_gym._recoded import RecodedDistribution
from benchmarks.speed import report
from tests.marks import slow_except

ROOT = Path(__file__).parent.parent
BLOCKS = {
    str(page.relative_to(ROOT)): blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL))
}

# A page that uses a framework or an optimiser trains, in a new process. Of those, `make test` runs only the README.
WITHOUT_TRAINING = [page for page, blocks in BLOCKS.items() if not re.search("_rllib|stable_b|optim", "".join(blocks))]


@pytest.mark.parametrize("page", slow_except(BLOCKS, "README.md", *WITHOUT_TRAINING))
def test_page(page, tmp_path):
    """The blocks of a page run in order, as one program."""
    for package in re.findall(r"^from (imitation|tianshou)\b", "".join(BLOCKS[page]), re.MULTILINE):
        pytest.importorskip(package, reason="the tox environment `ecosystem` has it")
    (tmp_path / "page.py").write_text("\n".join(BLOCKS[page]))
    result = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]


@pytest.mark.parametrize("package", ["actiondist", "actiondist_gym"])
def test_docstrings(package):
    names = [module.name for module in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}.")]
    results = [doctest.testmod(importlib.import_module(name)) for name in names]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0


def test_the_tables_of_timings_are_those_of_the_saved_results():
    for name in report.PAGES:
        assert report.page(name) == (ROOT / "docs" / name).read_text("utf-8")
    overall = report.summary()[0]
    for name in ("median ratio", "geometric mean ratio", "worst ratio"):
        assert f"{overall[name]:.1f} times" in (ROOT / "README.md").read_text("utf-8")


def test_each_head_has_one_row_in_the_table_of_heads():
    rows = re.findall(r"^\|[^|]+\| \[`(\w+)\(", (ROOT / "docs/heads.md").read_text("utf-8"), re.MULTILINE)
    heads = [name for name in actiondist.__all__ if name.endswith("Head") and name != "Head"]
    assert sorted(rows) == sorted(heads)


def test_the_readme_links_to_every_page_and_to_nothing_else():
    """MkDocs checks the links of the other pages."""
    links = re.findall(r"\]\((docs/[^)#]+)#?([^)]*)\)", (ROOT / "README.md").read_text("utf-8"))
    assert set(ROOT.glob("docs/**/*.md")) <= {ROOT / path for path, _ in links}
    for path, anchor in links:
        assert (ROOT / path).exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)$", (ROOT / path).read_text("utf-8"), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_each_distribution_is_in_the_reference():
    classes = [
        cls for base in (ActionDistribution, GraphDistribution, RecodedDistribution) for cls in base.__subclasses__()
    ]
    ours = [cls for cls in classes if cls.__module__.startswith("actiondist")]
    internal = {"DiscreteDistribution", "GraphDistribution", "RecodedDistribution", "Completed", "_EpsilonGreedy"}
    names = {cls.__name__ for cls in ours} - internal
    assert [name for name in names if f".{name}\n" not in (ROOT / "docs/api.md").read_text("utf-8")] == []


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("benchmarks/*/*.py")), ids=lambda path: path.stem)
def test_the_benchmarks_import_only_what_exists(path):
    """Nothing else runs them, so they could fall behind the helpers that they share."""
    for module, names in re.findall(r"^from (benchmarks\S+) import (\w.*)$", path.read_text(), re.MULTILINE):
        pytest.importorskip(module)
        assert [name for name in names.split(", ") if not hasattr(sys.modules[module], name)] == []
