"""The manual names all that is public, its links lead somewhere, and the samples that doctest skips run."""

import re
import textwrap
from pathlib import Path

import pytest

import offload

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
SUBMODULES = {"fortran", "plugin", "pyomp", "testing"}


def test_the_index_has_each_public_name_under_a_page_that_describes_it():
    public = set(offload.__all__) - SUBMODULES
    public |= {f"{module}.{name}" for module in SUBMODULES for name in getattr(offload, module).__all__}
    indexed, undescribed = [], []
    for row in (DOCS / "names.rst").read_text().split("* - ")[1:]:
        page, names = (DOCS / re.search("<(.*)>", row)[1]).read_text(), re.findall("``(.*?)``", row)
        indexed += names
        undescribed += [name for name in names if not re.search(rf"\b{name.split('.')[-1]}\b", page)]
    assert sorted(indexed) == sorted(public)
    assert undescribed == []


@pytest.mark.parametrize("page", [ROOT / "README.rst", *DOCS.glob("*.rst")], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"<([^<>#\s]+)#?([^<>\s]*)>`_", page.read_text()):
        headings = re.findall(r"^(.+)\n[-=]+$", (page.parent / path).read_text(), re.MULTILINE)
        assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_the_pytorch_sample():
    pytest.importorskip("torch")
    sample, names = re.search(r"code:: python\n((?:\n|   .*\n)+)", (DOCS / "pytorch.rst").read_text())[1], {}
    exec(textwrap.dedent(sample), names)
    assert names["batch"].cpu().equal(names["frames"][:8, 16:240, 16:240].permute(0, 3, 1, 2).float())
