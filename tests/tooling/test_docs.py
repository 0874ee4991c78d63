import doctest
import importlib.util
import inspect
import re

import numpy as np
import pytest
from helpers import ROOT, run_python

import convprim

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Each public module, and the library that it needs.
MODULES = {
    "convprim": "numpy",
    "convprim.post": "numpy",
    "convprim.testing": "numpy",
    "convprim.interop": "scipy",
    "convprim.interop.ndimage": "numpy",
    "convprim.interop.signal": "scipy",
    "convprim.interop.torch": "torch",
    "convprim.interop.dask": "dask",
}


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


def public_callables(module):
    """Its functions and classes, and the classes' methods, by name."""
    pytest.importorskip(MODULES[module])
    module = importlib.import_module(module)
    found = {
        name: getattr(module, name)
        for name in getattr(module, "OWN", module.__all__)
        if callable(getattr(module, name))
    }
    for name, kind in list(found.items()):
        if inspect.isclass(kind):
            methods = inspect.getmembers(kind, inspect.isfunction)
            found |= {f"{name}.{method}": function for method, function in methods if not method.startswith("_")}
    if module is convprim:  # `execute` is a property, which gives each pass its own method
        desc = convprim.ConvDesc(np.ones((1, 1, 1)), np.ones((1, 1, 1)))
        for number, one in enumerate((desc, desc.backward_data(), desc.backward_weights())):
            found[f"Primitive.execute of pass {number}"] = execute = convprim.Primitive(one).execute
            assert execute.__doc__ == convprim.Primitive.execute.__doc__
    return found


def section(function, title):
    found = re.search(rf"^{title}\n-+\n(.*?)(\n\n\w+\n-+\n|\Z)", inspect.cleandoc(function.__doc__ or ""), re.M | re.S)
    return found[1] if found else ""


@pytest.mark.parametrize("module", MODULES)
def test_every_public_name_has_an_example_that_runs(module):
    for name, function in public_callables(module).items():
        given = {"np": np, "convprim": convprim}
        test = doctest.DocTestParser().get_doctest(section(function, "Examples"), given, name, None, None)
        code = "".join(example.source + (example.exc_msg or "") for example in test.examples)
        assert re.search(rf"\b{function.__name__}\b", code), f"{name} has no example of itself"
        report = []
        assert not doctest.DocTestRunner(verbose=False).run(test, out=report.append).failed, "".join(report)


@pytest.mark.parametrize("module", MODULES)
def test_every_public_parameter_is_documented(module):
    for name, function in public_callables(module).items():
        if inspect.isclass(function) and issubclass(function, Exception):
            continue
        entries = re.findall(r"^(\S[^:\n]*).*\n    \S", section(function, "Parameters"), re.MULTILINE)
        documented = set(re.findall(r"\w+", " ".join(entries)))
        # `**unknown` is there only to refuse a misspelt keyword with advice.
        taken = set(inspect.signature(function).parameters) - {"self", "unknown"}
        assert taken <= documented, name
        assert documented <= taken or function.__name__ == "execute", name  # the passes share one docstring


def test_it_works_without_docstrings():
    script = """
        from convprim import interop, post
        print(post.elu().kind, post.elu.__doc__, interop.ndimage.correlate([1, 2], [3]))
    """
    done = run_python(script, PYTHONOPTIMIZE="2")
    assert done.stdout == "elu None [3 6]\n", done.stderr
