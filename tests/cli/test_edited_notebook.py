"""One run of an edited notebook on labels with markup, rendered to every format."""

import re
import shutil
import subprocess
import sys
from base64 import b64encode
from zipfile import ZipFile

import nbformat
import pandas as pd
import pytest
import yaml
from command_helpers import hash_tables, read_json, read_text_table, run_command, write_params
from notebook_helpers import (
    ALL_FORMATS,
    FORMATS,
    make_code_cell,
    make_markdown_cell,
    needs_poppler,
    needs_quarto,
    read_docx_xml,
    read_report_text,
    remove_whitespace,
    write_notebook,
)
from PIL import Image
from simulators import make_planted

from rankpick import read_model
from rankpick.report.plain_page import write_plain_page
from rankpick.report.staging import find_quarto

MARKUP_LABELS = [
    "<script>alert(1)</script>",
    "{{< env HOME >}}",
    "{{< include x.txt >}}",
    "a|b",
    "a$_$b",
    "=1+1",
    "a--b...c",
    "@fig-1",
]
NUMERIC_LABELS = ["NA", "nan", "null", "007", "1.10", "1E5", "SEPT2", "-1"]
TITLE = "T <script>alert(1)</script> {{< env HOME >}} a$_$b *c*"
FILE = "{{< env HOME >}} a$_$b.csv"


def edit_notebook(packaged_path, directory):
    """As a scientist would: a parameter, a caption, a sentence, a deleted cell, and cells of their own."""
    cells = nbformat.read(packaged_path, as_version=4).cells
    next(cell for cell in cells if "parameters" in cell.metadata.get("tags", [])).source += "\nmine = 3"
    overview = next(cell for cell in cells if "label: fig-selection_overview" in cell.source)
    overview.source = overview.source.replace("fig-cap: >-\n#|", "fig-cap: >-\n#|   My caption.\n#|")
    cells = [cell for cell in cells if "label: fig-convergence" not in cell.source]
    added = [
        make_code_cell('print("mine is", mine + 1)'),
        make_code_cell('#| include: false\nprint("not", "included")'),
        make_code_cell('print("my", "scratch")', "notebook-only"),
        make_markdown_cell("My jottings", "notebook-only"),
        make_markdown_cell("![My design](design.png)\n\nAs in @own2020, and see @fig-own."),
        make_code_cell('#| label: fig-own\n#| fig-cap: "My own figure."\nrankpick.plot_components(model)'),
        make_code_cell("rankpick.plot_rank_selection(selection)"),
        make_code_cell(
            'from matplotlib.figure import Figure\nrun.page.figure(Figure((2, 1)), "by name", "By a *call*.")'
        ),
    ]
    front = nbformat.v4.new_raw_cell("---\nbibliography: refs.bib\nauthor: The laboratory\n---")
    write_notebook(directory / "notebooks" / "cp.ipynb", [front, *cells[:-1], *added, cells[-1]])
    Image.new("RGB", (37, 11), "red").save(directory / "notebooks" / "design.png")
    (directory / "refs.bib").write_text(
        "@book{own2020, author = {{Our Consortium}}, title = {Protocols}, year = {2020}}"
    )
    (directory / "reports" / "templates" / "cp").mkdir(parents=True)
    (directory / "reports" / "templates" / "cp" / "sparsity.md").write_text("My sentence on rank {{ model.rank }}.")


@pytest.fixture(scope="module")
def project(root, tmp_path_factory):
    """Eight features, so that the report lists them all; one sample is lost."""
    directory = tmp_path_factory.mktemp("a {project}")
    cells = pd.MultiIndex.from_product(
        [MARKUP_LABELS, NUMERIC_LABELS, ["TP10", "TP2", "TP1"]], names=["gene", "colony", "time"]
    )
    table = pd.DataFrame(
        {"x": make_planted((8, 8, 3), 1, density=1, noise=0.2).dataset.values.ravel()}, cells
    ).reset_index()
    table["species"] = table.colony.isin(NUMERIC_LABELS[:4]).map({True: "_a$_$b", False: "<b>"})
    table.query("colony != '007' or time != 'TP2'").to_csv(directory / FILE, index=False)
    data = {"path": FILE, "modes": cells.names, "value": "x", "group": "species"}
    edit_notebook(root / "notebooks" / "cp.ipynb", directory)
    params = write_params(directory, data=data | {"modes": list(cells.names)}, title=TITLE, lambdas=[0.01], mine=41)
    run_command(directory, "run", params, "--to", ALL_FORMATS)
    return directory


@pytest.fixture
def run(project):
    return project / "reports" / "study"


def test_run_writes_every_result_file(run):
    files = {path.relative_to(run).as_posix() for path in run.rglob("*")}
    figures = [
        "rank_selection_lambda_zero",
        "optimal_rank_lambda_selection",
        "grid_search_sse_heatmap",
        "grid_search_fms_heatmap",
    ]
    assert files >= {f"figures/{name}.{extension}" for name in figures for extension in ("png", "svg")}
    assert files >= {"report.ipynb", "params.yml", "model/gene_factors.csv", "model/model.nc", *hash_tables(run)}
    assert read_json(run / "optimal_parameters.json")["optimal_rank"] == 1
    provenance = read_json(run / "provenance.json")
    assert provenance["fits_computed"] > provenance["fits_reused"] == 0
    assert list(provenance["inputs"]) == [FILE]


def test_result_files_keep_labels_and_escape_formulas(run):
    assert set(read_text_table(run / "model" / "colony_factors.csv").colony) == set(NUMERIC_LABELS)
    assert list(read_text_table(run / "model" / "time_factors.csv").time) == ["TP1", "TP2", "TP10"]
    escaped = {f"'{label}" if label[0] in "=@" else label for label in MARKUP_LABELS}
    assert set(read_text_table(run / "model" / "membership.csv").feature) == escaped
    assert [set(factor.index) for factor in read_model(run / "model" / "model.nc")[1][:2]] == [
        set(MARKUP_LABELS),
        set(NUMERIC_LABELS),
    ]


@pytest.mark.parametrize("extension", FORMATS)
def test_report_escapes_user_text(run, extension):
    text = read_report_text(run, extension)
    for expected in [TITLE, FILE, *MARKUP_LABELS, "Figure S1", "Table S1"]:
        assert remove_whitespace(expected) in text
    assert not re.search(r"rankpick\.search|:::|\{%", text)


@pytest.mark.parametrize("extension", FORMATS)
def test_report_applies_notebook_and_template_edits(run, extension):
    text = read_report_text(run, extension)
    for expected in ("mine is 42", "Figure S1. My caption.", "My sentence on rank 1.", "My own figure.", "By a call."):
        assert remove_whitespace(expected) in text
    number = re.search(r"andsee(FigureS\d+)", text)[1]
    assert f"{number}.Myownfigure." in text
    for absent in ("not included", "my scratch", "My jottings", "<Figure", "<Axes", "The iterations that"):
        assert remove_whitespace(absent) not in text


@needs_quarto
@pytest.mark.parametrize("extension", FORMATS)
def test_report_includes_user_image_and_bibliography(run, extension):
    text = read_report_text(run, extension)
    for expected in ("My design", "Our Consortium (2020)", "Protocols", "The laboratory", "SIAM Review"):
        assert remove_whitespace(expected) in text
    design = (run.parents[1] / "notebooks" / "design.png").read_bytes()
    if extension == "html":
        assert b64encode(design).decode() in (run / "report.html").read_text()
    elif extension == "pdf":
        assert re.search(
            r"image +37 +11 ", subprocess.check_output(["pdfimages", "-list", run / "report.pdf"], text=True)
        )
    else:
        with ZipFile(run / "report.docx") as parts:
            assert design in map(parts.read, parts.namelist())


@pytest.mark.parametrize("extension", FORMATS[1:])
def test_supplement_has_no_key_or_path(run, extension):
    text = read_report_text(run, extension)
    keys = [key for key in yaml.safe_load((run / "params.yml").read_text()) if "_" in key]
    assert not [word for word in (*keys, "`", remove_whitespace(str(run.parents[2]))) if word in text]


@needs_quarto
def test_docx_keeps_blocks_together_and_numbers_pages(run):
    with ZipFile(run / "report.docx") as parts:
        styles, footer = parts.read("word/styles.xml").decode(), parts.read("word/footer1.xml").decode()
    for style in ("CardOpening", "TableTextKept"):
        assert f'w:val="{style}"' in read_docx_xml(run)
        assert "keepNext" in re.search(f'w:styleId="{style}".*?</w:style>', styles, re.DOTALL)[0]
    assert "PAGE" in footer and "footerReference" in read_docx_xml(run)


@needs_quarto
def test_docx_has_image_for_each_caption(run):
    captions = re.findall(r"FigureS\d+\.[A-Z]", read_report_text(run, "docx"))
    assert read_docx_xml(run).count("<w:drawing>") >= len(set(captions)) > 5


@needs_quarto
@needs_poppler
def test_pdf_has_vector_figures(run):
    assert len(subprocess.check_output(["pdfimages", "-list", "-l", "1", run / "report.pdf"]).splitlines()) == 2


@needs_quarto
def test_quarto_renders_moved_run(run, tmp_path):
    moved = shutil.copytree(run, tmp_path / "reports" / "study", ignore=shutil.ignore_patterns("report.html"))
    quarto = find_quarto()
    command = [quarto.executable, "render", "reports/study/report.ipynb", "--to", "html"]
    subprocess.run(command, cwd=tmp_path, env=quarto.get_environment(), check=True, capture_output=True)
    assert read_report_text(moved, "html") == read_report_text(run, "html")


def test_plain_page_has_same_figures_and_text(run, tmp_path):
    plain = shutil.copytree(run, tmp_path / "study")
    write_plain_page(plain)
    text = read_report_text(plain, "html")
    assert all(
        remove_whitespace(expected) in text for expected in [TITLE, FILE, *MARKUP_LABELS, "mine is 42", "My caption."]
    )
    assert not re.search(r"notincluded|myscratch|\{\.folded|@fig-own", text)
    pages = [(directory / "report.html").read_text() for directory in (plain, run)]
    assert pages[0].count("data:image/svg") == pages[1].count("data:image/svg") == len(list(run.glob("figures/*.svg")))


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_report_navigation_on_phone_makes_no_request(run):
    from playwright.sync_api import expect, sync_playwright

    requests, dialogs = [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(offline=True, viewport={"width": 390, "height": 800})
        page.on("request", lambda request: requests.append(request.url))
        page.on("dialog", lambda dialog: (dialogs.append(dialog.message), dialog.dismiss()))
        page.goto((run.parent / "index.html").as_uri())
        page.get_by_role("link", name=TITLE).click()
        page.wait_for_url("**/report.html")
        assert page.locator("h1").inner_text() == TITLE
        assert page.locator(".captioned-figure img").evaluate_all("all => all.every(x => x.naturalWidth && x.alt)")
        members = page.locator(".searchable[data-where='{}']")
        members.get_by_role("searchbox").fill("alert")
        expect(members.locator("tbody td:first-child")).to_have_text([MARKUP_LABELS[0]])
        page.evaluate("document.querySelectorAll('details').forEach(fold => fold.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        page.get_by_role("link", name="All reports").click()
        page.wait_for_url("**/index.html")
    assert {url.split(":")[0] for url in requests} <= {"file", "data"}
    assert not dialogs


def test_stored_params_reproduce_tables(project, run):
    assert yaml.safe_load((run / "params.yml").read_text())["cv"] == "split-half"
    run_command(project, "run", run / "params.yml", "--output", "again", "--no-render")
    assert hash_tables(project / "again" / "study") == hash_tables(run)
    assert (project / "again" / "study" / "_quarto.yml").read_text() == (run / "_quarto.yml").read_text()
    assert read_json(project / "again" / "study" / "provenance.json")["fits_reused"] == 0


@needs_quarto
def test_rerun_reuses_fits_and_keeps_formats_and_user_files(project, tmp_path):
    shutil.copytree(project, tmp_path, dirs_exist_ok=True)
    run = tmp_path / "reports" / "study"
    (run / "figures" / "mine.txt").write_text("notes")
    checkpoints = {path: path.stat().st_mtime_ns for path in tmp_path.glob("reports/.checkpoints/*/*/*")}
    run_command(tmp_path, "run", "study.yml", "--to", "docx")
    assert {path: path.stat().st_mtime_ns for path in tmp_path.glob("reports/.checkpoints/*/*/*")} == checkpoints
    assert read_json(run / "provenance.json")["fits_computed"] == 0
    assert (run / "report.pdf").exists()
    run_command(tmp_path, "run", "study.yml", "--no-render", "--set", "seed=1")
    assert not (run / "report.pdf").exists()
    assert (run / "figures" / "mine.txt").read_text() == "notes"


def run_papermill(root, directory, *arguments):
    command = [sys.executable, "-m", "papermill", root / "notebooks" / "cp.ipynb", "out.ipynb", *arguments]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True)


def test_papermill_writes_result_files(root, tmp_path):
    params = write_params(tmp_path)
    process = run_papermill(
        root, tmp_path, "-f", params, "-p", "seed", "7", "-p", "ranks", "[1,2]", "-p", "tol", "1e-4"
    )
    assert process.returncode == 0, process.stderr
    stored = yaml.safe_load((tmp_path / "reports" / "study" / "params.yml").read_text())
    assert (stored["seed"], stored["ranks"], stored["tol"]) == (7, [1, 2], 1e-4)
    assert read_json(tmp_path / "reports" / "study" / "optimal_parameters.json")["optimal_rank"] == 2


def test_sweep_shares_fits_and_compares_runs(tmp_path):
    sweep = write_params(tmp_path, sweep={"rank_rule": ["1se", "min"]})
    broken = write_params(tmp_path, "broken", data={"path": "gone.npy", "modes": ["a", "b", "c"]})
    process = run_command(tmp_path, "run", broken, sweep, "--no-render", status=2)
    assert "gone.npy" in process.stderr
    summary = pd.read_csv(tmp_path / "reports" / "summary.csv").set_index("name")
    assert "gone.npy" in summary.error["broken"]
    swept = summary[summary.sweep == "study"]
    assert (list(swept.rank_rule), set(swept.optimal_rank)) == (["1se", "min"], {2})
    assert all((tmp_path / "reports" / name / "report.ipynb").exists() for name in swept.index)
    first, second = (read_json(tmp_path / "reports" / name / "provenance.json") for name in swept.index)
    assert (second["fits_computed"], second["fits_reused"]) == (0, first["fits_computed"])
    index = (tmp_path / "reports" / "index.html").read_text()
    for expected in (
        "Failed: gone.npy",
        "The 2 runs choose the same number of components: 2",
        "The choice in each run",
        "Of 2 distinct results, all 2 runs below share 2.",
    ):
        assert expected in index
    comparison = run_command(tmp_path, "compare", *(f"reports/{name}" for name in swept.index)).stdout
    assert [line.split()[:3] for line in comparison.splitlines()[1:3]] == [["1", "1", "1.00"], ["2", "2", "1.00"]]
    assert "missing" in run_command(tmp_path, "compare", "missing", "missing", status=2).stderr
