"""The code in the docs and the notebooks runs, and the generated table is current."""

import inspect
import re
import runpy
from pathlib import Path

import jax
import nbclient
import nbformat
import pytest

import composite_rules
import prim

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.S | re.M)
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if EXAMPLE.search(page.read_text())
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_print_what_the_page_shows(page, capsys, monkeypatch, tmp_path, request):
    if "\nimport cyipopt" in page.read_text():
        pytest.importorskip("cyipopt")
    request.addfinalizer(lambda: jax.config.update("jax_enable_x64", False))
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for code, shown in EXAMPLE.findall(page.read_text()):
        exec(compile(code, page.name, "exec"), namespace)
        assert capsys.readouterr().out.split() == shown.split(), code


def test_the_readme_shows_the_rule_as_it_is_written():
    source = inspect.getsource(composite_rules.index_add_double_grad)
    assert source in (ROOT / "README.md").read_text()


def test_the_reference_has_every_public_name():
    listed = set(re.findall(r"^::: (.*)", (ROOT / "docs" / "api.md").read_text(), re.M))
    modules = {name: getattr(prim, name).__module__ for name in prim.__all__}
    assert not [name for name, at in modules.items() if listed.isdisjoint([at, f"{at}.{name}"])]


@pytest.mark.slow
def test_the_table_of_ops_is_current():
    table = runpy.run_path(str(ROOT / "docs" / "make_op_table.py"))["page"]()
    assert (ROOT / "docs" / "ops.md").read_text() == table, "run docs/make_op_table.py"


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
@pytest.mark.sweep(8)
def test_notebook(path, monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")  # they train, so they need optimised code
    notebook = nbformat.read(path, 4)
    assert "assert" in notebook.cells[-1].source
    nbclient.execute(notebook, cwd=str(path.parent), timeout=600)
