"""Every kind of page content, in every format and in a browser. The notebook fits no model."""

import csv
import gzip
import io
import re
import shutil
import subprocess
from base64 import b64decode
from xml.etree import ElementTree

import pytest
from command_helpers import run_command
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
    write_project,
)
from PIL import Image, ImageStat

from rankpick.report.plain_page import write_plain_page

MARKUP = "<img src=x onerror=alert(1)></script>"
LABEL = f"{MARKUP} {{{{< env HOME >}}}} a|b *c* @kolda2009 $d$"
PRIVATE_DIRECTORY = "/server/ann_lee"
GENES = ["CD40", "CD4", MARKUP, "=1+1", 'a,"b"']
CELLS = [
    make_code_cell(
        f"label = {LABEL!r}\n"
        "from rankpick.utils.findings import Finding\n"
        'page.verdict(Verdict("unusable", "No model", label))\n'
        'page.findings([Finding("odd_code", "A fact.", "Set some_key.")])'
    ),
    make_markdown_cell(
        "## First\n\nSee @fig-lambda_0.5, @fig-last and @tbl-genes, after [@dejong1993] and @hastie2009."
    ),
    make_code_cell("#| label: fig-lambda_0.5\n#| fig-cap: >-\n#|   Half of {{ mine }}: {{ label }}\nplot_line(1, 2)"),
    make_code_cell("#| label: fig-nothing\n#| fig-cap: Nothing to say.\nNone"),
    make_code_cell("#| label: tbl-empty\n#| tbl-cap: Nothing to say.\npd.DataFrame()"),
    make_code_cell(
        "#| label: tbl-genes\n#| tbl-cap: >-\n#|   Genes\n#|   of {{ label }}\n"
        f'pd.DataFrame({{"=Gene": {GENES!r}, "q": [0.0123456, np.nan, 1, 2, -3], "Long" * 12: True}})'
    ),
    make_code_cell('#| include: false\npage.table(pd.DataFrame({"a": ["unshown"]}), "unshown", "unshown")'),
    make_code_cell('print("printed", label)\npd.DataFrame({"bare": [label]})'),
    make_code_cell('pd.DataFrame({"styled": ["{{< env HOME >}}"]}).style'),
    make_markdown_cell("## Cards"),
    make_code_cell(
        'with page.card(label, "one"):\n'
        '    page.searchable("members", where={"Component": 2})\n'
        'with page.screen_only(), page.fold("Others"), page.card("Inner", "inner"):\n'
        '    page.figure(plot_line(2, 1), "lambda_0.25", "On the screen alone.", alt="A falling line")\n'
        f"genes = {GENES!r} + [f'g{{number}}' for number in range(995)]\n"
        'members = pd.DataFrame({"Gene": np.repeat(genes, 3), "Component": [1, 2, 3] * 1000, "Loading": range(3000)})\n'
        'page.searchable(members, "members", "Every member.", known=["ACTB", "E. coli"], filtered=["XIST"])'
    ),
    make_code_cell(
        "#| label: fig-last\n#| fig-cap: Through pyplot.\nimport matplotlib.pyplot as plt\n"
        "figure, ax = plt.subplots(figsize=(3, 1))\nfigure"
    ),
    make_markdown_cell("## Asides {.screen-only}\n\nFor the author."),
    make_markdown_cell("## More {.folded}\n\nFolded words."),
    make_code_cell('with page.screen_only():\n    page.text("## Next\\n\\nAfter the fold.")'),
    make_code_cell(
        'formatted = {"r": ["−0.24", "1,137"], "Gain": ["13.5%", "–"], "SSE": ["−0.9 ± 0.01", "1 ± 2"]}\n'
        'page.table(pd.DataFrame(formatted), "formatted", "Formatted numbers.")\n'
        "with page.screen_only():\n"
        '    page.table(members.head(2), "head", "The strongest.", download=members)\n'
        'page.text(page.fill_text("Read {{ path }}.", path=run.params.data.path[0]))\n'
        "print(run.params.data.path[0], run.directory)"
    ),
    make_markdown_cell(
        "## Methods\n\nWe fitted\n@dejong1993, as in @fig-last.\n\nSee [the site](https://example.org)."
    ),
    make_markdown_cell('## References\n\n<div id="refs"></div>'),
]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    project = tmp_path_factory.mktemp("project")
    run = write_project(project, *CELLS)
    (project / "study.yml").write_text(f"data: {{path: {PRIVATE_DIRECTORY}/x.npy}}\noutput_dir: {run.parent}")
    run_command(project, "run", project / "study.yml", "--to", ALL_FORMATS)
    return run


@pytest.fixture(scope="module")
def plain(run, tmp_path_factory):
    directory = shutil.copytree(run, tmp_path_factory.mktemp("plain") / "study")
    write_plain_page(directory)
    return directory


def assert_numbered_and_literal(text):
    for expected in (
        "See Figure S1, Figure S2 and Table S1, after (de Jong 1993) and Hastie et al. (2009).",
        f"Figure S1. Half of 3: {LABEL}",
        f"Table S1. Genes of {LABEL}",
        "Figure S2. Through pyplot.",
        f"No model. {LABEL}",
        f"printed {LABEL}",
        f"bare {LABEL}",
        "0 {{< env HOME >}}",
        "CD40 0.0123 yes CD4 – yes",
        "Folded words.",
        "Chemometrics",
    ):
        assert remove_whitespace(expected) in text
    for absent in ("Nothingtosay", "unshown", "FigureS3", "TableS3", "Kolda", ":::", "/home/someone", "\u2060"):
        assert absent not in text


@pytest.mark.parametrize("extension", FORMATS)
def test_report_numbers_captions_and_escapes_text(run, extension):
    assert_numbered_and_literal(read_report_text(run, extension))


def test_plain_page_numbers_captions_and_escapes_text(plain):
    assert_numbered_and_literal(read_report_text(plain, "html"))


@pytest.mark.parametrize("extension", FORMATS)
def test_report_shows_advice_and_settings_only_in_html(run, extension):
    text = read_report_text(run, extension)
    assert "Afact." in text
    for private in ("Set some_key", "odd_code", "For the author", "On the screen alone", "rankpick run", "max_iter"):
        assert (remove_whitespace(private) in text) == (extension == "html")


def test_report_keeps_dotted_names_and_omits_hidden_table_data(run):
    files = {path.name for path in run.glob("figures/*")}
    assert files == {
        f"{name}.{extension}" for name in ("lambda_0.5", "lambda_0.25", "last") for extension in ("png", "svg")
    }
    assert "unshown" not in (run / "report.html").read_text()


@needs_quarto
def test_docx_keeps_captions_with_floats(run):
    word = "{http://schemas.openxmlformats.org/wordprocessingml/2006/main}"
    body = ElementTree.fromstring(read_docx_xml(run)).find(f"{word}body")
    parts = [
        "table" if part.tag == f"{word}tbl" else part.find(f".//{word}pStyle").get(f"{word}val")
        for part in body
        if part.tag == f"{word}tbl" or part.find(f".//{word}pStyle") is not None
    ]
    assert parts[parts.index("TableCaption") + 1] == "table"
    assert " ".join(parts).count("CaptionedFigure ImageCaption") == 2 == read_docx_xml(run).count("<w:drawing>")
    styles = ElementTree.fromstring(read_docx_xml(run, "styles"))
    held = {style.get(f"{word}styleId") for style in styles if style.find(f".//{word}keepNext") is not None}
    assert held >= {"TableCaption", "TableHeading", "CaptionedFigure"}


@pytest.fixture(scope="module", params=["run", "plain"])
def tab(request, browser, tmp_path_factory):
    """The report as it is mailed: alone, and opened offline."""
    path = tmp_path_factory.mktemp("mailed") / "report.html"
    shutil.copy(request.getfixturevalue(request.param) / "report.html", path)
    tab = browser.new_page(offline=True, permissions=["clipboard-read", "clipboard-write"])
    tab.violations = []
    tab.on(
        "request",
        lambda request: re.match("data:|blob:|file:.*report.html", request.url) or tab.violations.append(request.url),
    )
    tab.on("dialog", lambda dialog: (tab.violations.append(dialog.message), dialog.dismiss()))
    tab.on("pageerror", lambda error: tab.violations.append(str(error)))
    tab.goto(path.as_uri())
    tab.locator(".searchable tbody tr").nth(19).wait_for()
    return tab


@pytest.fixture
def page(tab):
    yield tab
    assert not tab.violations


def download_file(page, container, label):
    with page.expect_download() as saved:
        container.get_by_role("button", name=label).click()
    return saved.value.suggested_filename, saved.value.path().read_bytes()


def parse_csv(content):
    return list(csv.reader(io.StringIO(content.decode("utf-8-sig"))))


def search_table(page, text, expected_text):
    from playwright.sync_api import expect

    table = page.locator(".searchable").last
    table.get_by_role("searchbox").fill(text)
    expect(table).to_contain_text(expected_text)
    return table, [row.split("\t") for row in table.locator("tbody tr").all_inner_texts()]


@pytest.mark.parametrize("width", [390, 800, 1280])
def test_page_shows_contents_and_fits_viewport_width(page, width):
    page.set_viewport_size({"width": width, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    box = page.locator("#TOC").get_by_role("link", name="Cards").bounding_box()
    assert 0 <= box["x"] < width - box["width"]
    assert page.get_by_role("link", name="All reports").get_attribute("href") == "../index.html"


def test_figure_enlarges_and_shows_scroll_hint_on_phone(page):
    figure = page.locator(".captioned-figure").first
    page.set_viewport_size({"width": 390, "height": 800})
    figure.get_by_role("button", name="Enlarge").click()
    assert figure.locator("img").bounding_box()["width"] > 700
    assert figure.locator(".picture").evaluate("frame => (frame.scrollLeft = 200, frame.scrollLeft)") == 200
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert figure.get_by_text("Scroll sideways").is_visible()
    figure.get_by_role("button", name="Shrink").click()
    assert not figure.get_by_text("Scroll sideways").is_visible()
    assert figure.locator("img").bounding_box()["width"] < 390
    page.set_viewport_size({"width": 1280, "height": 800})
    assert not figure.get_by_text("Enlarge").is_visible()


@pytest.mark.parametrize("width", [390, 1280])
def test_table_shows_shadow_only_on_overflow(page, width):
    page.set_viewport_size({"width": width, "height": 800})
    frame = page.locator(".captioned-table .scroller").first
    image = Image.open(io.BytesIO(frame.screenshot())).convert("L")
    edge = image.crop((image.width - 3, 0, image.width - 2, image.height))
    is_shaded = ImageStat.Stat(edge).median[0] < 240
    assert is_shaded == frame.evaluate("frame => frame.scrollWidth > frame.clientWidth") == (width == 390)


def test_search_lists_exact_matches_first(page):
    _, rows = search_table(page, "cd4", "3 rows match exactly")
    assert [row[:2] for row in rows] == [[gene, component] for gene in ("CD4", "CD40") for component in "123"]
    _, rows = search_table(page, "onerror", "1 to 3 of 3")
    assert [row[0] for row in rows] == [MARKUP] * 3
    search_table(page, "actb", "ACTB is in the data, but has no row")


def test_searchable_view_filters_and_sorts_numerically(page):
    from playwright.sync_api import expect

    view = page.locator("#one .searchable")
    expect(view).to_contain_text("of 1,000 rows")
    for first in ("1", "2,998"):
        view.locator("th", has_text="Loading").click()
        expect(view.locator("tbody td").nth(1)).to_have_text(first)


def test_csv_download_is_complete_and_escapes_formulas(page):
    name, content = download_file(page, page.locator(".captioned-table").first, "CSV")
    escaped = [gene.replace("=1", "'=1") for gene in GENES]
    columns = list(zip(*parse_csv(content), strict=True))
    assert (name, columns[:2]) == ("study_genes.csv", [("'=Gene", *escaped), ("q", "0.0123456", "", "1", "2", "-3")])
    table, _ = search_table(page, "", "of 3,000 rows")
    rows = parse_csv(download_file(page, table, "CSV")[1])
    assert (len(rows), [row[0] for row in rows[1:16:3]]) == (3001, escaped)


def test_figure_has_alt_text_and_both_downloads(page, run):
    descriptions = page.locator("img").evaluate_all("images => images.map(image => image.alt)")
    assert len(descriptions) == 3
    assert LABEL in descriptions[0]
    assert descriptions[1] == "A falling line"
    figure = page.locator(".captioned-figure").first
    name, svg = download_file(page, figure, "SVG")
    assert (name, svg.split()) == ("study_lambda_0.5.svg", (run / "figures" / "lambda_0.5.svg").read_bytes().split())
    image = Image.open(io.BytesIO(download_file(page, figure, "PNG")[1]))
    assert image.size == (2400, 300)
    assert image.convert("L").getextrema() == (0, 255)


def test_fold_starts_collapsed_and_opens_from_link(page):
    assert not page.get_by_text("Folded words.").is_visible()
    assert not page.locator("#inner").is_visible()
    assert page.get_by_text("After the fold.").is_visible()
    assert page.locator("#TOC").get_by_role("link", name="Next").is_visible()
    page.locator("#TOC").get_by_role("link", name="More").click()
    page.get_by_text("Folded words.").wait_for()
    page.evaluate("location.hash = 'inner'")
    page.locator("#inner img").wait_for()


def test_verdict_levels_have_distinct_styles(page):
    colors = page.locator(".verdict.unusable").evaluate(
        """box => ["good", "caution", "unusable"].map(level => {
            box.className = `verdict ${level}`;
            return getComputedStyle(box).backgroundColor;
        })"""
    )
    assert len(set(colors)) == 3
    assert page.locator(".verdict").inner_text().startswith("Do not use. No model.")


def test_shared_files_have_no_absolute_path(run, plain):
    texts = [read_report_text(run, extension) for extension in ALL_FORMATS.split(",")]
    assert all("Readx.npy." in text for text in texts)
    paths = [run / "report.html", run / "report.ipynb", plain / "report.html", *run.parent.glob("*.[hc]*")]
    texts += [path.read_text() for path in paths]
    encoded_settings = (run / ".report" / "tables" / "settings.js").read_text().split('"')[-2]
    texts.append(gzip.decompress(b64decode(encoded_settings)).decode())
    assert not [text[:40] for text in texts if "/server/" in text or str(run.parents[2]) in text]


def test_csv_download_has_plain_numbers(page):
    table = page.locator(".captioned-table[data-key=formatted]")
    assert parse_csv(download_file(page, table, "CSV")[1]) == [
        ["r", "Gain (%)", "SSE", "SSE (±)"],
        ["-0.24", "13.5", "-0.9", "0.01"],
        ["1137", "", "1", "2"],
    ]
    assert "The file has" not in table.inner_text()


def test_csv_download_states_difference_from_table(page):
    table = page.locator(".captioned-table[data-key=head]")
    assert "The file has all 3,000 rows; this table shows 2." in table.inner_text()
    assert len(parse_csv(download_file(page, table, "CSV")[1])) == 3001
    table, _ = search_table(page, "cd40", "The file has 3 matching rows.")
    assert len(parse_csv(download_file(page, table, "CSV")[1])) == 4


def test_search_distinguishes_filtered_from_unknown(page):
    search_table(page, "xist", "XIST is in the input, but was filtered out before fitting.")
    search_table(page, "Nope1", "Nope1 is not in the data.")


@pytest.mark.parametrize("query", ["cd4, G7;xist, e. coli, Nope", "g7 CD4 XIST Nope,E. coli"])
def test_search_takes_list(page, query):
    search_table(page, "", "1 to 10 of 3,000 rows")
    table, rows = search_table(page, query, "6 rows match exactly. E. coli is in the data, but has no row")
    assert [row[0] for row in rows] == ["CD4"] * 3 + ["g7"] * 3
    assert "filtered out before fitting. Nope is not in the data." in table.inner_text()


def test_search_takes_pasted_column(page):
    from playwright.sync_api import expect

    table, _ = search_table(page, "", "1 to 10 of 3,000 rows")
    page.evaluate("navigator.clipboard.writeText('E. coli\\r\\ng1\\r\\ng2\\r\\n')")
    table.get_by_role("searchbox").press("ControlOrMeta+V")
    expect(table).to_contain_text("6 rows match exactly. E. coli is in the data")


def test_methods_copy_has_no_local_links(page):
    page.get_by_role("button", name="Copy the Methods").click()
    text, markup = page.evaluate(
        """async () => {
            const [item] = await navigator.clipboard.read();
            return Promise.all(["text/plain", "text/html"].map(async type => (await item.getType(type)).text()));
        }"""
    )
    assert text == "We fitted de Jong (1993), as in Figure S2.\n\nSee the site."
    assert re.findall('href="(.*?)"', markup) == ["https://example.org/"]


@needs_poppler
def test_print_includes_collapsed_sections(page):
    page.evaluate("document.querySelectorAll('details').forEach(details => details.open = false)")
    text = subprocess.check_output(["pdftotext", "-", "-"], input=page.pdf()).decode()
    assert "Folded words." in text
    assert "On the screen alone." in text
    assert page.locator("details[open]").count() == 0


def test_page_loads_with_malformed_hash(page):
    page.goto(page.url.partition("#")[0] + "#100%")
    page.reload()
    search_table(page, "cd4", "3 rows match exactly")
