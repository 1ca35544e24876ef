"""The shipped notebook, run once by the command with a hand-picked rank."""

import ast
import html
import json
import re
import subprocess
import sys

import nbformat
import numpy as np
import pandas as pd
import pytest
import yaml
from cp_report_helpers import (
    make_tensor,
)

from rankpick.config.params import CPParams

FIGURES_OF_0_1_0 = [
    "component_loadings",
    "component_reproducibility",
    "convergence",
    "grid_search_fms_heatmap",
    "grid_search_sse_heatmap",
    "optimal_rank_lambda_selection",
    "rank_selection_lambda_zero",
    "reproducible_components_by_rank",
    "sample_diagnostics",
    "selection_overview",
]


def read_page(run):
    outputs = [output for cell in nbformat.read(run / "report.ipynb", 4).cells for output in cell.get("outputs", [])]
    return html.unescape(" ".join(output.get("data", {}).get("text/markdown", "") for output in outputs))


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("project")
    np.save(directory / "data.npy", make_tensor())
    data = {"path": "data.npy", "modes": ["gene", "mouse", "day"]}
    keys = {"data": data, "ranks": [1, 2, 3], "lambdas": [1], "bootstraps": 3, "final_rank": 3, "jobs": 1}
    (directory / "study.yml").write_text(yaml.safe_dump(keys))
    command = [sys.executable, "-m", "rankpick", "run", "study.yml", "--no-render"]
    done = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return directory / "reports" / "study", done.stdout + done.stderr


def test_notebook_reports_picked_model_with_cards_for_results(finished_run):
    run, console = finished_run
    page = read_page(run)
    for text in (console, (run.parent / "index.html").read_text(), page):
        assert "Rank 3, λ" in text
        assert "Rank 2, λ" not in text
    assert "hand-picked λ" not in page
    assert json.loads((run / "optimal_parameters.json").read_text())["final_model"]["hand_picked"] == ["rank"]
    components = pd.read_csv(run / "model" / "components.csv")
    assert components.robust.tolist() == [True, True, False]
    assert [f"### Component {number}" in page for number in components.component] == components.robust.tolist()


def test_notebook_writes_files_and_columns_of_0_1_0(finished_run, root):
    run, _ = finished_run
    assert all((run / "figures" / f"{name}.{kind}").exists() for name in FIGURES_OF_0_1_0 for kind in ("png", "svg"))
    (old,) = (path.parent for path in root.glob("tests/fixtures/written_by_0.1.0/**/scores.csv"))
    for name in ("full_grid_results", "scores", "fits", "model/components", "model/membership"):
        assert set(pd.read_csv(old / f"{name}.csv")) <= set(pd.read_csv(run / f"{name}.csv")), name
    before, now = (json.loads((directory / "optimal_parameters.json").read_text()) for directory in (old, run))
    assert before.keys() <= now.keys()
    for key in ("rank_selection", "lambda_selection", "final_model"):
        assert before[key].keys() <= now[key].keys()
    for name, columns in {
        "members": ["component", "feature", "loading", "direction"],
        "associations": ["component", "covariate", "test", "n", "effect", "p", "q"],
        "enrichment": ["component", "direction", "set", "size", "overlap", "fold", "p", "q", "features"],
        "design_effects": ["term", "variance_share", "p", "q", "captured_share"],
        "samples": ["mouse", "component_1"],
    }.items():
        assert list(pd.read_csv(run / "model" / f"{name}.csv"))[: len(columns)] == columns


def test_notebook_reports_each_block_of_each_result(root, tmp_path):
    settings = ["ranks=[3]", "lambdas=[0]", "bootstraps=2", "jobs=1"]
    command = [sys.executable, "-m", "rankpick", "run", "params/multiomics_sim.yml", "--no-render"]
    command += ["--output", str(tmp_path), *(f"--set={setting}" for setting in settings)]
    process = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    run = tmp_path / "multiomics_sim"
    page = " ".join(read_page(run).split())
    variance, members, membership, components = (
        pd.read_csv(run / "model" / f"{name}.csv") for name in ("block_variance", "members", "membership", "components")
    )
    results = variance[variance.component.isin(components.component[components.robust])]
    assert 0 < results.present.sum() < len(results)
    for row in results.itertuples():
        assert (f"members of component {row.component} in {row.block}," in page) == bool(row.n_features)
        assert not row.present or f"| {row.variance_explained:.1%} |" in page
    keys = ["block", "feature", "component"]
    assert set(membership[membership.member].set_index(keys).index) == set(members.set_index(keys).index)
    assert "is shared by genes and metabolites" in page
    assert "The data formed a matrix of 40 proteins × 24 subjects" in page


def test_notebook_declares_every_parameter(root):
    cells = nbformat.read(root / "notebooks" / "cp.ipynb", 4).cells
    (source,) = (cell.source for cell in cells if "parameters" in cell.metadata.get("tags", []))
    assert {line.split(" = ")[0] for line in source.splitlines() if "  # " in line} == set(CPParams.model_fields)


def iter_finding_severities(path):
    """Yield the code and severity of each `Finding(...)` call in a source file."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "Finding":
            severity = [*node.args[3:], *(keyword.value for keyword in node.keywords if keyword.arg == "severity")]
            yield node.args[0].value, severity[0].value if severity else "note"


def test_manual_lists_every_finding_with_severity(root):
    paths = [path for path in root.glob("src/rankpick/**/*.py") if "pls" not in path.relative_to(root).as_posix()]
    severities = dict(pair for path in paths for pair in iter_finding_severities(path))
    manual = (root / "docs" / "report.md").read_text()
    assert not [code for code in severities if f"`{code}`" not in manual]
    assert {code for code, level in severities.items() if level == "caution"} == set(re.findall(r"`(\w+)`†", manual))
