"""Declared dependencies, and the discovery of Quarto."""

import ast
import os
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from rankpick.report.project import init_project
from rankpick.report.staging import find_quarto


@pytest.fixture(scope="module")
def project(root):
    return tomllib.loads((root / "pyproject.toml").read_text())["project"]


def test_pyproject_declares_every_import(root, project):
    extras = [line for extra, lines in project["optional-dependencies"].items() if extra != "dev" for line in lines]
    declared = {canonicalize_name(Requirement(line).name) for line in [*project["dependencies"], *extras]}
    nodes = [node for path in (root / "src").rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    imported = {module.partition(".")[0] for module in modules} - {*sys.stdlib_module_names, "rankpick"}
    providers = packages_distributions()
    assert not [name for name in imported if not declared & set(map(canonicalize_name, providers.get(name, [name])))]


def test_pyproject_gives_minimum_versions(project):
    assert not [line for line in project["dependencies"] if ">=" not in line]


def test_python_version_is_consistent(root, project, tmp_path):
    version = (root / ".python-version").read_text().strip()
    init_project(tmp_path)
    assert project["requires-python"] == f">={version}"
    for directory in (root, tmp_path):
        assert f"python={version}" in yaml.safe_load((directory / "environment.yml").read_text())["dependencies"]


def test_environment_lists_main_tools(root):
    *conda, pip = yaml.safe_load((root / "environment.yml").read_text())["dependencies"]
    listed = {name.partition(">")[0] for name in [*conda, *pip["pip"]]}
    assert listed >= {
        "jupyter",
        "papermill",
        "quarto",
        "numpy",
        "pandas",
        "tensorly",
        "tensorly-viz",
        "seaborn",
        "joblib",
    }


@pytest.mark.parametrize(
    ("directory", "package", "from_conda"),
    [("bin", "quarto-1.6.43-0", True), ("bin", "python-3.14-0", False), ("Scripts", "python-3.14-0", False)],
)
def test_quarto_gets_conda_variables_only_from_conda(tmp_path, monkeypatch, directory, package, from_conda):
    for name in (f"{directory}/quarto", f"conda-meta/{package}.json"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text('#!/bin/sh\necho "$QUARTO_DENO" > report.html\n')
        (tmp_path / name).chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(tmp_path / ("bin/python" if directory == "bin" else "python.exe")))
    monkeypatch.setattr(os, "environ", {"PATH": ""})
    find_quarto().render_report(tmp_path, "html")
    assert (tmp_path / "report.html").read_text().strip() == (str(tmp_path / "bin" / "deno") if from_conda else "")
