"""The manual's code runs, its links lead somewhere, and the files that it names exist."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
FOLDERS = ("src", "tests", "tools", "benchmarks", "examples", "docs", ".ci")
#: The names that examples give to the reader's own scripts.
READERS_FILES = {"train.py", "model.py"}

FENCED = r"(?ms:^ *```.*?^ *```)"
INLINE = r"`[^`\n]*`"


def code_of(page):
    return "\n".join(re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text()))


def anchors_of(page):
    headings = re.findall(r"(?m)^#+ (.*)", re.sub(FENCED, "", page.read_text()))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.filterwarnings("error::ostinato.EagerWarning")
@pytest.mark.parametrize("page", [*filter(code_of, PAGES)], ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "page.py"
    script.write_text(code_of(page))
    assert "torch" in runpy.run_path(str(script), run_name="page")


def broken_links(page):
    prose = re.sub(f"{FENCED}|{INLINE}", "", page.read_text())
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            yield f"{file}#{anchor}"


def paths_named(page):
    """Yield each path in the page's code that is meant to be in the repository."""
    for code in re.findall(f"{FENCED}|{INLINE}", page.read_text()):
        for word in re.findall(r"[\w.~$/-]+", code):
            is_whole_span = code == f"`{word}`" and word not in READERS_FILES
            if word.startswith(tuple(f"{folder}/" for folder in FOLDERS)):
                yield word.rstrip(".")
            elif is_whole_span and re.fullmatch(r"\w[\w/]*(\.py|/)", word):
                yield word


def missing_paths(page):
    """A page may leave out a path's first folders, as in `state/walk.py`."""
    files = [f"/{path.relative_to(ROOT)}" for top in FOLDERS for path in (ROOT / top).rglob("*")]
    files = [file for file in files if "__pycache__" not in file]
    for path in paths_named(page):
        is_folder = path.endswith("/")
        if not any(
            f"/{path}" in file if is_folder else file.endswith(f"/{path}") for file in files
        ):
            yield path


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_anchors_resolve(page):
    assert list(broken_links(page)) == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_source_paths_exist(page):
    assert list(missing_paths(page)) == []


def test_broken_links_and_missing_paths_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `title`\n[a](#a-title) [`b`](#comment) [c](gone.md)\n"
        "`ir/graph.py` `graph.py` `ir/` `train.py` `ir/gone.py` `gone.py` `gone/`\n"
        "```sh\n# comment\npytest tests/test_docs.py tests/gone\n```\n"
    )
    assert list(broken_links(page)) == ["#comment", "gone.md#"]
    assert list(missing_paths(page)) == ["ir/gone.py", "gone.py", "gone/", "tests/gone"]
