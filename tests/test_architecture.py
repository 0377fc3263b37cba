"""Imports follow the order in docs/architecture.md, and the contributor's pages name real code."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PACKAGE_DIRECTORY = ROOT / "src/ohmtorch"
SOURCES = {
    path.relative_to(PACKAGE_DIRECTORY): path.read_text(encoding="utf-8")
    for path in PACKAGE_DIRECTORY.rglob("*.py")
}


def read_page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def get_module_name(path):
    return ".".join(["ohmtorch", *path.with_suffix("").parts]).removesuffix(".__init__")


def find_imports():
    """Map each module to those of ours that it imports, also in functions or for type checking."""
    modules = {get_module_name(path): source for path, source in SOURCES.items()}
    imports = {name: set() for name in modules}
    for name, source in modules.items():
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.ImportFrom) and node.module in modules:
                submodules = (f"{node.module}.{alias.name}" for alias in node.names)
                imports[name] |= {item if item in modules else node.module for item in submodules}
            elif isinstance(node, ast.Import):
                imports[name] |= {alias.name for alias in node.names} & modules.keys()
    return imports


def get_package(module_name):
    return [*module_name.split("."), None][1]


def test_modules_have_no_import_cycle():
    imports = find_imports()
    # The import hook loads this when a script first imports aihwkit, after ohmtorch is complete.
    imports["ohmtorch.compat"].remove("ohmtorch.compat.names")
    assert len([*graphlib.TopologicalSorter(imports).static_order()]) == len(imports)


def test_packages_import_only_from_lower_ones():
    table = read_page("architecture.md").split("## Packages")[1].split("\n## ")[0]
    packages = re.findall(r"`(\w+)`", "".join(re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)))
    directories = {path.parts[0] for path in SOURCES if len(path.parts) > 1}
    assert directories <= set(packages)
    rank = {package: index for index, package in enumerate(packages)}
    upward_imports = [
        (name, imported)
        for name, imported_names in find_imports().items()
        for imported in imported_names
        if rank.get(get_package(imported), len(rank)) < rank.get(get_package(name), -1)
    ]
    assert upward_imports == []


@pytest.mark.parametrize("page", ["architecture.md", "contributing.md"])
def test_page_names_existing_files_and_identifiers(page):
    text = re.sub(r"```.*?```", "", read_page(page), flags=re.DOTALL)
    paths = re.findall(r"`([\w/]+\.py)`", text)
    missing_paths = [
        path for path in paths if not ((ROOT / path).exists() or Path(path) in SOURCES)
    ]
    conftest = (ROOT / "tests/conftest.py").read_text(encoding="utf-8")
    words = set(re.findall(r"\w+", " ".join([*SOURCES.values(), conftest])))
    missing_names = set(re.findall(r"`@?(\w+)`", text)) - words
    assert paths and missing_paths == [] and missing_names == set()
