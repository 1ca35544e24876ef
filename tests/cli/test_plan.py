"""Params files, their validation, and their expansion into runs."""

import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from command_helpers import write_params

from rankpick import InputError
from rankpick.cli.main import main
from rankpick.cli.plan import plan_runs
from rankpick.config.params import CPParams, PLSParams, read_params, validate_params
from rankpick.config.schema import Schema

DATA = "data: {example: coral_sim}\n"


def parse_params(tmp_path, text):
    (tmp_path / "p.yml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return validate_params(read_params(tmp_path / "p.yml"), "p.yml")


def test_params_yaml_scalars_follow_schema(tmp_path):
    params = parse_params(
        tmp_path, DATA + "name: 007\ntitle: NO\nseed: 010\ntol: 1e-5\nranks: 3\ncv: Split-Half\nlambdas:\n"
    )
    assert (params.name, params.title, params.seed, params.tol) == ("007", "NO", 10, 1e-5)
    assert (params.ranks, params.cv, params.lambdas) == ([3], "split-half", None)


def test_read_params_accepts_bom_and_crlf(tmp_path):
    text = DATA + "title: Köln\n"
    assert parse_params(tmp_path, text.replace("\n", "\r\n").encode("utf-8-sig")) == parse_params(tmp_path, text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (DATA + "bootstrap: 3", "p.yml: unknown key 'bootstrap'. Did you mean 'bootstraps'"),
        ("data: {path: a.npy, exlude: [b]}", "data: unknown key 'exlude'. Did you mean 'exclude'"),
        (DATA + "preprocess: {centre: true}", "preprocess: unknown key 'centre'. Did you mean 'center'"),
        (DATA + "ranks: [0]", "ranks: should be greater than or equal to 1"),
        (DATA + "lambdas: [-1]", "lambdas: should be greater than or equal to 0"),
        (DATA + "ranks: []", "the list is empty"),
        (DATA + "seed: 1\nseed: 2", "line 3: .*'seed' is given twice"),
        (DATA + "\tseed: 1", "line 2: not valid YAML"),
        (DATA + "model: pca", "should be 'cp' or 'pls'"),
        (DATA + "seed: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("title: x", "'data' is required"),
        ("", "at least `data:`"),
        *(
            (DATA + f"name: '{name}'", "cannot name a directory")
            for name in ("../x", "/x", "a\\b", "..", ".checkpoints", "index.html")
        ),
    ],
)
def test_params_errors_name_key(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        parse_params(tmp_path, text)


def test_plan_expands_sweep_and_override_pins_key(tmp_path):
    path = tmp_path / write_params(tmp_path, sweep={"seed": [1, 2], "preprocess.center": [True, False]})
    runs = plan_runs([path], {}, {})
    assert [(run.params.seed, run.params.preprocess.center) for run in runs] == [
        (1, True),
        (1, False),
        (2, True),
        (2, False),
    ]
    assert runs[1].name == "study_seed-1_preprocess.center-false"
    assert [run.params.seed for run in plan_runs([path], {"seed": "9"}, {})] == [9, 9]


@pytest.fixture
def edited_notebook(root, tmp_path, monkeypatch):
    notebook = nbformat.read(root / "notebooks" / "cp.ipynb", as_version=4)
    cell = next(cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", []))
    cell.source += "\ntop_genes: int = 5\ncutoff = 1\nplate = 'A'\nshow = False\nmarkers = []"
    (tmp_path / "notebooks").mkdir()
    nbformat.write(notebook, tmp_path / "notebooks" / "cp.ipynb")
    monkeypatch.chdir(tmp_path)


def test_plan_passes_and_sweeps_custom_parameters(edited_notebook):
    Path("p.yml").write_text(DATA + "cutoff: 1e-5\nplate: 12\nmarkers: [NO, 007, 3]\nsweep: {top_genes: [1, 2]}")
    assert [run.custom_parameters for run in plan_runs([Path("p.yml")], {"show": "yes"}, {})] == [
        {"cutoff": 1e-5, "plate": "12", "markers": ["NO", "007", 3], "show": True, "top_genes": top} for top in (1, 2)
    ]


def test_plan_rejects_misspelled_custom_parameter(edited_notebook, capsys):
    Path("p.yml").write_text(DATA + "top_gene: 3")
    assert main(["run", "p.yml"]) == 2
    assert "unknown key 'top_gene'. Did you mean 'top_genes'?" in capsys.readouterr().err


def test_plan_names_invalid_notebook(edited_notebook, capsys):
    Path("notebooks/cp.ipynb").write_text("<<<<<<< HEAD")
    Path("plain.yml").write_text(DATA + "jobs: 1")
    Path("own.yml").write_text(DATA + "top_genes: 3")
    assert main(["run", "plain.yml", "own.yml", "--no-render"]) == 2
    assert capsys.readouterr().err.count(": notebooks/cp.ipynb") == 2


def test_plan_rejects_duplicate_run_names(tmp_path):
    first, second = plan_runs([tmp_path / write_params(tmp_path, stem, name="same") for stem in "ab"], {}, {})
    assert first.name != second.name
    assert "share a directory" in str(second.params)


@pytest.mark.parametrize(("model", "schema"), [("cp", CPParams), ("pls", PLSParams)])
def test_notebook_declares_every_key_and_has_no_outputs(root, model, schema):
    cells = nbformat.read(root / "notebooks" / f"{model}.ipynb", as_version=4).cells
    declared = {}
    exec(next(cell.source for cell in cells if "parameters" in cell.metadata.get("tags", [])), {}, declared)
    assert declared.keys() == schema.model_fields.keys()
    assert isinstance(validate_params(declared, "notebook"), schema)
    assert not any(cell.get("outputs") for cell in cells)


def test_plan_accepts_packaged_params(root):
    assert not [
        run.params for run in plan_runs(sorted(root.glob("params/*.yml")), {}, {}) if isinstance(run.params, InputError)
    ]


@pytest.mark.parametrize("arguments", [["--help"], ["run", "bad.yml"], ["check", "bad.yml"]])
def test_command_help_and_validation_import_no_numerical_library(tmp_path, arguments):
    (tmp_path / "bad.yml").write_text(DATA + "rank: 3")
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "rankpick", *arguments],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    imported = {line.split("|")[-1].strip() for line in process.stderr.splitlines()}
    assert process.returncode == (0 if "--help" in arguments else 2)
    assert "argparse" in imported
    assert not imported & {"numpy", "pandas", "numba", "scipy", "matplotlib"}


def test_check_describes_the_run_and_writes_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["check", write_params(tmp_path), "--set", "bootstraps=5"]) == 0
    message = capsys.readouterr().out
    for expected in (
        "60 genes × 8 colonies × 4 time points",
        "No value is missing",
        "split-half",
        "Fits: ",
        "Time: about",
    ):
        assert expected in message
    assert not Path("reports").exists()


def test_run_rejects_pdf_without_quarto(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("rankpick.cli.batch.find_quarto", lambda: None)
    assert main(["run", write_params(tmp_path), "--to", "pdf"]) == 2
    assert "need Quarto" in capsys.readouterr().err
    assert not Path("reports").exists()


def test_index_drops_failure_of_retried_params_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("first", "second"):
        Path("p.yml").write_text(f"name: {name}")
        assert main(["run", "p.yml"]) == 2
    assert [line.split(",")[0] for line in Path("reports/summary.csv").read_text().splitlines()] == ["name", "second"]


BLOCKS = """
preprocess: {center: true, transform: log1p}
metadata: subjects.csv
blocks:
  genes: {data: {path: genes.npy}, preprocess: {transform: vst}, gene_sets: go.gmt}
  lipids: {data: {path: lipids.csv, modes: [lipid, subject]}, weight: 2}
"""


def test_blocks_inherit_top_level_keys_and_can_be_swept(tmp_path):
    (tmp_path / "p.yml").write_text(BLOCKS + "sweep: {blocks.genes.preprocess.top_features: [10, 20]}")
    runs = plan_runs([tmp_path / "p.yml"], {"blocks.lipids.weight": "3"}, {})
    assert [run.params.get_blocks()["genes"].preprocess.top_features for run in runs] == [10, 20]
    genes, lipids = runs[0].params.get_blocks().values()
    assert (genes.preprocess.transform, genes.preprocess.center, genes.gene_sets) == ("vst", True, ["go.gmt"])
    assert (lipids.preprocess.transform, lipids.metadata, lipids.weight) == ("log1p", ["subjects.csv"], 3)


def test_get_blocks_returns_data_as_one_block(tmp_path):
    params = parse_params(tmp_path, DATA + "gene_sets: go.gmt\npreprocess: {scale: true}")
    (block,) = params.get_blocks().values()
    assert (block.data, block.preprocess, block.gene_sets) == (params.data, params.preprocess, ["go.gmt"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BLOCKS + DATA, "either `data` or `blocks`"),
        (BLOCKS + "gene_sets: go.gmt", "inside the block"),
        (BLOCKS + "validation: {gene: {path: b.npy}}", "'gene' is not a block. Did you mean 'genes'"),
        (BLOCKS.replace("weight", "wieght"), "blocks.lipids: unknown key 'wieght'"),
        (BLOCKS.replace("weight: 2", "weight: 0"), "blocks.lipids.weight: should be greater than 0"),
        (BLOCKS.replace("weight: 2", "adjust: age"), "blocks.lipids: `covariates` and `adjust` apply to all"),
        ("blocks: {}", "at least 1 item"),
    ],
)
def test_blocks_errors_name_key(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        parse_params(tmp_path, text)


def test_plan_rejects_unknown_rank_rule(tmp_path):
    (run,) = plan_runs([tmp_path / write_params(tmp_path, sweep={"rank_rule": ["min", "stabel"]})], {}, {})
    assert "study.yml" in str(run.params)
    assert "stabel" in str(run.params)


def iter_subclasses(base):
    for subclass in base.__subclasses__():
        yield subclass
        yield from iter_subclasses(subclass)


@pytest.mark.parametrize("schema", dict.fromkeys(iter_subclasses(Schema)), ids=lambda schema: schema.__name__)
def test_every_schema_rejects_an_unknown_key(schema):
    with pytest.raises(InputError, match="unknown key 'misspelled'"):
        schema.parse({"misspelled": 1})
