"""Each package says what it may import. import-linter checks that those imports point one way."""

import importlib
import re

import grimp
import pytest

from tests.conftest import ROOT

PACKAGES = sorted(path.parent.name for path in ROOT.glob("localspec/*/__init__.py"))


@pytest.fixture(scope="module")
def imports():
    return grimp.build_graph("localspec", cache_dir=None)


@pytest.mark.parametrize("package", PACKAGES)
def test_a_package_imports_what_it_says(imports, package):
    name = f"localspec.{package}"
    (listed,) = re.findall(r"May import: (.*)\.", importlib.import_module(name).__doc__)
    found = set()
    for module in imports.find_descendants(name):
        found |= {other.split(".")[1] for other in imports.find_modules_directly_imported_by(module) if "." in other}
    assert found - {package} == set(listed.split(", ")) - {"nothing"}
