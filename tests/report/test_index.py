"""index.html in a browser, and summary.csv."""

import io
from dataclasses import asdict

import pandas as pd
import pytest

from rankpick.report.index import IndexEntry, Summary, Verdict, format_summary_csv, render_index
from rankpick.utils.findings import Finding

MARKUP = "<img src=x onerror=alert(1)> {{ 7 * 7 }}"
CURVE = [(1, 0.82), (2, 0.61), (3, 0.55), (4, 0.56), (6, 0.63), (9, 48.0)]


def make_summary(title, level, rank=3, findings=(), accuracy=""):
    summary = Summary(
        verdict=Verdict(level, f"Headline of {level}", f"Reason of {level}."),
        shape="900 genes × 12 subjects × 5 days",
        choice=f"Rank {rank}",
        chosen={"rank": rank, "lambda": 0.4 * rank},
        findings=list(findings),
        curve=CURVE,
        marked=rank,
        reproducible=f"{rank} of {rank}",
        accuracy=accuracy,
        axes=("Rank", "Held-out error"),
    )
    return {"title": title, **asdict(summary)}


SHARED_COMPONENTS = {1: ["1", "2", ""], 2: ["2", "1, 3", ""], 3: ["1", "", "2"]}
FINDING = Finding("rank_at_edge", f"The error was still falling. {MARKUP}", "Try higher ranks.")
ENTRIES = [
    IndexEntry(
        "a #1 100%", make_summary(MARKUP, "good", accuracy="Q² 0.97"), ["report.html", "report.pdf", "report.ipynb"]
    ),
    IndexEntry("careful", make_summary("long_" * 30, "caution", findings=[FINDING]), ["report.html"]),
    IndexEntry("noise", make_summary("Noise", "unusable", 1), ["report.html"]),
    IndexEntry("broken", failure=f"{'directory/' * 30}: there is no such file. {MARKUP}"),
    IndexEntry("stale", make_summary("Stale", "good"), ["report.html"], failure="The kernel died."),
    *(
        IndexEntry(
            f"s{seed}",
            make_summary("", level, seed + 1),
            ["report.html"],
            MARKUP,
            {"seed": str(seed), "cv": MARKUP},
            shared_components=SHARED_COMPONENTS.get(seed, []),
        )
        for seed, level in enumerate(["good", "good", "caution", "unusable"], start=1)
    ),
    IndexEntry("s5", sweep=MARKUP, swept={"seed": "5"}, failure="Out of memory."),
]


@pytest.fixture(scope="module")
def page(browser, tmp_path_factory):
    path = tmp_path_factory.mktemp("index") / "index.html"
    path.write_text(render_index(ENTRIES), encoding="utf-8")
    page = browser.new_page()
    page.goto(path.as_uri())
    page.locator("summary").click()
    return page


def test_index_shows_verdict_as_text_and_color(page):
    badges = page.locator(".run .badge")
    assert badges.all_inner_texts() == ["Ready to use", "Use with care", "Do not use", "Failed", "Failed"]
    assert len(set(badges.evaluate_all("all => all.map(badge => getComputedStyle(badge).backgroundColor)"))) == 4
    text = page.inner_text("body")
    for expected in ("Reason of good.", "Q² 0.97", FINDING.message, FINDING.advice, "Last good run", "no such file"):
        assert expected in text
    assert FINDING.code not in page.content()


def test_index_escapes_user_text_and_loads_no_resource(page):
    link = page.get_by_role("link", name=MARKUP, exact=True)
    assert link.get_attribute("href") == "a%20%231%20100%25/report.html"
    assert page.locator("img, script, link").count() == 0


def test_index_plot_matches_its_axes(page):
    def get_center(locator, axis, size):
        box = locator.bounding_box()
        return box[axis] + box[size] / 2

    plot = page.locator(".curve").first
    top, bottom = (get_center(plot.get_by_text(tick, exact=True), "y", "height") for tick in ("0.9", "0.5"))
    left, right = (get_center(plot.get_by_text(tick, exact=True), "x", "width") for tick in ("0", "10"))
    chosen = plot.locator(".chosen")
    assert 0.5 + 0.4 * (bottom - get_center(chosen, "y", "height")) / (bottom - top) == pytest.approx(0.55, abs=0.01)
    assert 10 * (get_center(chosen, "x", "width") - left) / (right - left) == pytest.approx(3, abs=0.1)
    assert page.locator(".unusable .chosen").count() == 0


def test_index_describes_sweep_disagreement(page):
    assert page.locator(".sweep > .headline").inner_text() == (
        "The runs disagree on the number of components: 2, 3 and 4. 1 run found no model to use. 1 run failed."
    )
    assert page.locator("tbody td text").all_text_contents() == ["2", "0.8", "3", "1.2", "4", "1.6"]


@pytest.mark.parametrize("width", [390, 1280])
def test_index_fits_viewport_width(page, width):
    page.set_viewport_size({"width": width, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_summary_csv_omits_optimum_of_unusable_run():
    summary = pd.read_csv(io.StringIO(format_summary_csv(ENTRIES)), dtype=str, keep_default_na=False).set_index("name")
    columns = ["status", "verdict", "optimal_rank", "findings"]
    assert summary.loc[["careful", "noise", "broken"], columns].to_numpy().tolist() == [
        ["done", "caution", "3", "rank_at_edge"],
        ["done", "unusable", "", ""],
        ["failed", "", "", ""],
    ]


def test_index_tabulates_shared_components(page):
    assert page.locator(".shared").inner_text() == "Of 3 distinct results, all 3 runs below share 1."
    table = page.get_by_label("The components that the runs share")
    assert table.locator("thead th").all_inner_texts() == ["Run", "In 3 runs", "In 2 runs", "In 1 run"]
    assert table.locator("td").all_inner_texts() == ["1", "2", "–", "2", "1, 3", "–", "1", "–", "2"]
