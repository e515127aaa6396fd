"""Every public docstring follows numpydoc's format, and its examples give the stated output."""

import doctest
import inspect
import pkgutil

import pytest
from numpydoc.docscrape import get_doc_object
from numpydoc.validate import Validator, validate

import logit_bench
import logit_kernels

PACKAGES = (logit_kernels, logit_bench)
IGNORED_CHECKS = {
    "ES01": "A summary line is enough for a simple function.",
    "SA01": "Most names have no close relative to list under See Also.",
}


class PublicNameValidator(Validator):
    """A validator that does not look up the line of a definition.

    Our classes set `__module__` to the package, so that look-up reads the wrong file and can raise.
    It only serves `# numpydoc ignore` comments, which we do not use.
    """

    source_file_def_line = None

    def __init__(self, obj_name):
        super().__init__(get_doc_object(pkgutil.resolve_name(obj_name)))


def is_defined_here(member):
    """Return True for a class or callable of our packages, and False for scikit-learn's."""
    package_name = (getattr(member, "__module__", None) or "").partition(".")[0]
    return callable(member) and package_name in {package.__name__ for package in PACKAGES}


def list_public_methods(cls):
    """Return the names of the public methods that `cls` defines, or inherits from our classes."""
    names = []
    for name in dir(cls):
        member = inspect.getattr_static(cls, name)
        if isinstance(member, classmethod):
            member = member.__func__
        if not name.startswith("_") and is_defined_here(member):
            names.append(name)
    return names


def list_public_names():
    names = []
    for package in PACKAGES:
        for name in package.__all__:
            member = getattr(package, name)
            if not callable(member):  # A constant such as __version__ has no docstring.
                continue
            qualified_name = f"{package.__name__}.{name}"
            names.append(qualified_name)
            if inspect.isclass(member):
                names += [f"{qualified_name}.{method}" for method in list_public_methods(member)]
    return names


PUBLIC_NAMES = list_public_names()


def test_compiled_and_inherited_methods_are_listed():
    assert "logit_kernels.Objective.loss" in PUBLIC_NAMES
    assert "logit_kernels.LogisticRegression.predict" in PUBLIC_NAMES
    assert "logit_kernels.LogisticRegression.get_params" not in PUBLIC_NAMES


@pytest.mark.parametrize("name", PUBLIC_NAMES)
def test_docstring_follows_numpydoc(name):
    errors = validate(name, PublicNameValidator)["errors"]
    assert [f"{code}: {message}" for code, message in errors if code not in IGNORED_CHECKS] == []


@pytest.mark.parametrize("name", PUBLIC_NAMES)
def test_docstring_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # An example may write files.
    docstring = inspect.getdoc(pkgutil.resolve_name(name)) or ""
    # The namespace is empty, so each example needs its own imports.
    test = doctest.DocTestParser().get_doctest(docstring, {}, name, None, 0)
    assert test.examples
    report = []
    result = doctest.DocTestRunner(verbose=False).run(test, out=report.append)
    assert result.failed == 0, "".join(report)
