import importlib.util
import re

import pytest
from helpers import ROOT, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def samples(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL))


@pytest.mark.parametrize("page", [page for page in PAGES if samples(page)], ids=lambda page: page.name)
def test_a_pages_samples_run_in_order(page):
    for library in re.findall(r"^import (\w+)", samples(page), re.MULTILINE):
        if not importlib.util.find_spec(library):
            pytest.skip(f"needs {library}")
    done = run_python(samples(page))
    assert done.returncode == 0, done.stderr


def test_the_filters_need_no_scipy():
    done = run_python("import sys; sys.modules['scipy'] = None\n" + samples(ROOT / "docs/from-scipy.md"))
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
