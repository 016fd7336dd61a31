"""The docs run, link and cover the public names. Pages that need a framework run in frameworks/."""

import inspect
import re

import pytest
from support.pages import PAGES, ROOT, code_of, needs_framework, prose_of, run_page

import shmloader as sl

RUNNABLE = [page for page in PAGES if code_of(page) and not needs_framework(page)]
MEMBERS = [(sl.Loader, name) for name in vars(sl.Loader) if not name.startswith("_")]
MEMBERS += [(sl.Source, "map"), (sl.Source, "filter"), (sl.Source, "flat_map"), (sl.Buckets, "plan")]
WITH_OPTIONS = [name for name in sl.__all__ if name[0].islower()]
WITH_OPTIONS += [
    "BatchInfo",
    "Buckets",
    "ChunkWriter",
    "Loader",
    "Pad",
    "Partition",
    "Timeout",
    "WhenStarved",
]


def words_in_code():
    """Those between backticks, on any page."""
    spans = [span for page in PAGES for span in re.findall(r"`([^`\n]+)`", prose_of(page))]
    return set(re.findall(r"\w+", " ".join(spans)))


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.name)
def test_the_code_runs(page, scripts):
    run_page(page, scripts)


def test_the_readme_runs_without_a_framework_and_lists_every_page():
    assert PAGES[0] in RUNNABLE
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name})" not in prose_of(PAGES[0])] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / path if path else page
        if not target.is_file() or (anchor and anchor not in anchors_of(target)):
            broken.append(f"{target.relative_to(ROOT)}#{anchor}")
    assert broken == []


@pytest.mark.parametrize(("owner", "name"), [*((sl, name) for name in sl.__all__), *MEMBERS])
def test_a_public_name_has_a_docstring_and_is_in_the_docs(owner, name):
    docstring = getattr(owner, name).__doc__
    assert docstring and not docstring.startswith(f"{name}(")  # as dataclasses and named tuples make one up
    assert name in words_in_code()


@pytest.mark.parametrize("name", WITH_OPTIONS)
def test_every_option_is_in_the_docs(name):
    options = inspect.signature(getattr(sl, name)).parameters.values()
    assert {option.name for option in options if option.kind != option.VAR_KEYWORD} <= words_in_code()
