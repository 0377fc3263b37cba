"""`help()` is complete and correct for every public name."""

import dataclasses
import doctest
import enum
import importlib
import inspect
import math
import re
from pathlib import Path

import pytest
import torch

import ohmtorch
from ohmtorch.config.base import Settings, is_preset_class
from ohmtorch.config.docstrings import get_default, get_written_docstring, parse_docstring

PACKAGE_DIRECTORY = Path(ohmtorch.__file__).parent
PUBLIC_OBJECTS = {name: getattr(ohmtorch, name) for name in ohmtorch.__all__} | {
    f"vocabulary.{name}": getattr(ohmtorch.vocabulary, name) for name in ohmtorch.vocabulary.__all__
}


def list_subclass_names(base):
    return [
        name
        for name, value in PUBLIC_OBJECTS.items()
        if isinstance(value, type) and issubclass(value, base)
    ]


def list_modules_with_examples():
    module_names = []
    for path in sorted(PACKAGE_DIRECTORY.rglob("*.py")):
        if re.search(r"^\s*>>> ", path.read_text(encoding="utf-8"), re.MULTILINE):
            parts = path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts
            module_names.append(".".join(parts).removesuffix(".__init__"))
    return module_names


def is_defined_in_ohmtorch(value):
    return getattr(value, "__module__", "").startswith("ohmtorch")


def get_class_docstring(cls):
    """Return the docstring in the class body, but not one that `dataclass` generated."""
    docstring = get_written_docstring(cls)
    return "" if docstring.startswith(f"{cls.__name__}(") else docstring


def iterate_public_methods(cls):
    for name in dir(cls):
        member = inspect.getattr_static(cls, name, None)
        function = getattr(member, "__func__", member)  # a classmethod or a staticmethod
        is_public_method = inspect.isfunction(function) and not name.startswith("_")
        if is_public_method and is_defined_in_ohmtorch(function):
            yield name, function


def get_method_docstring(cls, name):
    """As in `help()`, an override without a docstring has that of the overridden method."""
    docstrings = (getattr(base, name).__doc__ for base in cls.__mro__ if name in vars(base))
    return next(filter(None, docstrings), "")


def find_undocumented_arguments(function, docstring):
    names = [name for name in inspect.signature(function).parameters if name not in ("self", "cls")]
    return [name for name in names if not re.search(rf"\b{name}\b", docstring)]


def find_field_problem(cls, field, entry):
    if entry is None or not entry.meaning:
        return "no meaning"
    if not entry.unit:
        return "no unit"
    # A derived field gets its default from the constructor.
    expected = get_default(field) if field.init else getattr(cls(), field.name)
    if expected is dataclasses.MISSING:
        return None  # a required argument
    documented = eval(entry.default, {**vars(ohmtorch), "inf": math.inf})
    if documented != expected or isinstance(documented, bool) != isinstance(expected, bool):
        return f"the documented default is {entry.default}, but the actual one is {expected!r}"
    return None


@pytest.mark.parametrize("name", list_subclass_names(Settings))
def test_each_field_has_meaning_unit_and_correct_default(name):
    cls = PUBLIC_OBJECTS[name]
    entries = parse_docstring(inspect.getdoc(cls)).entries
    problems = {
        field.name: problem
        for field in dataclasses.fields(cls)
        if (problem := find_field_problem(cls, field, entries.get(field.name)))
    }
    assert problems == {}


@pytest.mark.parametrize("name", list_subclass_names(enum.Enum))
def test_each_enum_member_is_documented(name):
    cls = PUBLIC_OBJECTS[name]
    assert parse_docstring(get_written_docstring(cls)).entries.keys() == cls.__members__.keys()


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_public_object_has_a_docstring_that_names_its_arguments(name):
    value = PUBLIC_OBJECTS[name]
    if isinstance(value, type):
        assert get_class_docstring(value)
        if is_defined_in_ohmtorch(value.__init__):
            docstring = f"{value.__doc__}\n{value.__init__.__doc__}"
            assert find_undocumented_arguments(value.__init__, docstring) == []
    else:
        assert value.__doc__
        if callable(value):
            assert find_undocumented_arguments(value, value.__doc__) == []


@pytest.mark.parametrize("name", list_subclass_names(object))
def test_public_methods_have_docstrings_that_name_their_arguments(name):
    cls = PUBLIC_OBJECTS[name]
    problems = {}
    for method_name, function in iterate_public_methods(cls):
        docstring = get_method_docstring(cls, method_name)
        if not docstring:
            problems[function.__qualname__] = "no docstring"
        elif argument_names := find_undocumented_arguments(function, docstring):
            problems[function.__qualname__] = argument_names
    assert problems == {}


def requires_example(value):
    if isinstance(value, type):
        return not (issubclass(value, enum.Enum | Exception) or is_preset_class(value))
    return callable(value)


@pytest.mark.parametrize(
    "name", [name for name, value in PUBLIC_OBJECTS.items() if requires_example(value)]
)
def test_public_class_or_function_has_an_example(name):
    value = PUBLIC_OBJECTS[name]
    docstring = get_class_docstring(value) if isinstance(value, type) else inspect.getdoc(value)
    assert re.search(r"^Example:\n.*>>> ", docstring or "", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("module_name", list_modules_with_examples())
def test_examples_pass_as_doctests(module_name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = importlib.import_module(module_name)
    namespace = {"torch": torch, "ohmtorch": ohmtorch}
    doctests = doctest.DocTestFinder().find(module, globs=namespace)
    assert any(test.examples for test in doctests)
    runner = doctest.DocTestRunner(verbose=False)
    failure_reports = []
    with ohmtorch.use_backend("torch"):
        for test in doctests:
            torch.manual_seed(0)
            runner.run(test, out=failure_reports.append)
    assert not failure_reports, "".join(failure_reports)
