"""The label matcher, the term splitter, time modes, and text tables for metadata."""

import time

import numpy as np
import pandas as pd
import pytest
from io_helpers import get_error, write_file

from rankpick.exceptions import InputError
from rankpick.io.formats import read_frame
from rankpick.io.labels import LabelMatcher, format_unmatched, split_identifiers, split_terms, strip_float_suffixes
from rankpick.io.numerals import find_bins, is_missing_text
from rankpick.loading import load


@pytest.mark.parametrize(
    ("label", "query", "is_match"),
    [
        ("Tp53", "TP53", True),
        ("7", "007", True),
        ("602", "602.0", True),
        ("0.5", "0,5", True),
        ("ENSG0001", "ENSG0001.12", True),
        ("3-wk 2", "X3.wk.2", True),
        ("X3.wk.2", "3-wk 2", True),
        ("1.1", "1.10", False),
        ("CD4+", "CD4-", False),
        ("-7", "7", False),
        ("", "", False),
    ],
)
def test_matcher_accepts_only_respellings(label, query, is_match):
    assert LabelMatcher(["other", label]).find([query]).tolist() == [1 if is_match else -1]


@pytest.mark.parametrize(("labels", "query"), [(["Ko", "KO"], "ko"), (["a-1", "a+1"], "a.1"), (["01", "001"], "1")])
def test_matcher_rejects_ambiguous_query(labels, query):
    assert LabelMatcher(labels).find([query]).tolist() == [-1]
    with pytest.raises(InputError) as caught:
        LabelMatcher(labels).find([query], "sheet.csv")
    assert all(f"'{label}'" in str(caught.value) for label in labels)


def test_matcher_prefers_exact_label():
    matcher = LabelMatcher(["602", "Tp53", "ab", "AB", "1-d0"])
    assert matcher.find(["602.0", "TP53", "AB", "Ab", "X1.d0"]).tolist() == [0, 1, 3, -1, 4]


def test_format_unmatched_quotes_both_sides():
    assert format_unmatched(["S1", "S2"], ["P1"], "the file") == "The data have 'S1', 'S2'; the file has 'P1'."


def test_strip_float_suffixes_requires_all_integers():
    assert strip_float_suffixes(["602.0", "603.0"]) == ["602", "603"]
    assert strip_float_suffixes(["1.0", "1.5"]) == ["1.0", "1.5"]


def test_is_missing_text_keeps_none_as_level():
    assert [is_missing_text(text) for text in ("N/A", "g__", "-", "None")] == [True, True, True, False]


def test_find_bins_includes_upper_edge_of_last_bin():
    assert find_bins(["0", "30", "60", "61", "late"], ["0–30", "30–60"]) == ["0–30", "30–60", "30–60", None, None]


def test_matcher_with_origin_is_one_to_one():
    assert LabelMatcher(["ko"]).find(["KO", "ko"], "sheet.csv").tolist() == [-1, 0]
    with pytest.raises(InputError, match="either 'KO' or 'Ko'"):
        LabelMatcher(["ko"]).find(["KO", "Ko"], "sheet.csv")


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("map00010,map00020,", ["map00010", "map00020"]),
        ("PF00001.21 PF00002.3", ["PF00001.21", "PF00002.3"]),
        ("GO:0000001(InterPro)|-", ["GO:0000001"]),
        (
            "GO:0000001^process^ion flux, inward`GO:0000002^function^binding",
            ["ion flux, inward [GO:0000001]", "binding [GO:0000002]"],
        ),
        ("ion flux, inward; response to p53", ["ion flux, inward", "response to p53"]),
        (
            "cytosol [GO:0005829]; repair, nuclear [GO:0006281]",
            ["cytosol [GO:0005829]", "repair, nuclear [GO:0006281]"],
        ),
        ("GO:0005829(InterPro)|GO:0006281(PANTHER)", ["GO:0005829", "GO:0006281"]),
        ("ko:K06955,ko:K20000,", ["ko:K06955", "ko:K20000"]),
        ("-", []),
        ("None", []),
    ],
)
def test_split_terms_handles_pipeline_formats(cell, expected):
    assert split_terms(cell) == expected


@pytest.mark.parametrize(
    "cell", ["ko00010," * 50_000 + "!", "a" + "1" * 400_000 + "!", "a" + "1111(" * 80_000], ids=len
)
def test_split_terms_runs_in_linear_time(cell):
    start = time.process_time()
    assert split_terms(cell) == [cell]
    assert time.process_time() - start < 2  # quadratic time would take minutes


def test_split_identifiers_keeps_lineage():
    assert split_identifiers("P1; P2-2") == ["P1", "P2-2"]
    assert split_identifiers("k__B;g__G") == ["k__B;g__G"]


@pytest.mark.parametrize(
    ("modes", "expected"),
    [(["age", "day"], 3), (["age", "tissue"], 2), (["dose", "DayOfLife"], 3), (["cell_type", "candidate"], None)],
)
def test_time_axis_prefers_explicit_time(modes, expected):
    assert load(np.ones((2, 2, 2, 2)), modes=["gene", "mouse", *modes]).time_axis == expected


@pytest.mark.parametrize("delimiter", [",", "\t", ";"])
@pytest.mark.parametrize("header", [["Patient ID", "Age", "Sex"], ["Gene stable ID", "Gene name", "Gene type"]])
def test_read_frame_keeps_spaces_in_header(header, delimiter):
    rows = [header, ["a1", "4", "x y"], ["a2", "5", "z w"]]
    frame = read_frame(write_file("\n".join(map(delimiter.join, rows))), ["patient", "gene", "id", "name"], {})
    assert [list(frame), *frame.to_numpy().tolist()] == rows


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("id;ph;cells;day\na;7,25;1.500;1.2.2024\nb;7;12;3.2.2024\n", ["7.25", "1500", "1.2.2024"]),
        ("id\tph\tcells\tlist\na\t7.25\t1,500\tx,y\nb\t7\t12\tz\n", ["7.25", "1500", "x,y"]),
        ('id,ratio,plates,n\na,1.500,"1,2",3\nb,2.250,3,4\n', ["1.500", "1,2", "3"]),
    ],
)
def test_read_frame_uses_one_number_style(text, expected):
    assert read_frame(write_file(text), ["id"], {}).iloc[0, 1:].tolist() == expected


def test_read_frame_accepts_dataframe():
    frame, sources = pd.DataFrame({"id": ["a", "b", "c"], "age": [30.0, np.nan, 41.0], "note": [1, "x", None]}), {}
    expected = {"id": ["c", "a"], "age": ["41", "30"], "note": ["-", "1"]}
    for source in (frame.iloc[[2, 0]], frame.iloc[[2, 0]].set_index("id")):
        assert read_frame(source, [], sources).fillna("-").to_dict("list") == expected
    assert sources == {}
    assert "several levels" in get_error(pd.concat({"x": frame}, axis=1), [], {}, reader=read_frame)
