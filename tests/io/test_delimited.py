"""Tables as people, R and spreadsheets save them: the right values, or a message that gives the location."""

import gzip

import numpy as np
import pandas as pd
import pytest
from io_helpers import CLEAN, CLEAN_VALUES, MATRIX, MODES, SAMPLES, TIDY, get_error, make_tidy_frame, write_file

from rankpick.loading import load

HEADER, ROW1, ROW2 = CLEAN.splitlines()
R_ROWS = '"g1",1.5,2,3,4\n"g2",5,6,7,1234.25\n'
R_NAMES = '"A-TP1","A-TP2","B-TP1","B-TP2"\n'
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
SHEET = "library,colony,time\nA-TP1,A,TP1\nA-TP2,A,TP2\nB-TP1,B,TP1\nB-TP2,B,TP2\n"

DIALECTS = {
    "write.csv": '"",' + R_NAMES + R_ROWS,
    "write.table": (R_NAMES + R_ROWS).replace(",", " "),
    "write.table with tabs": (R_NAMES + R_ROWS).replace(",", "\t"),
    "row counter": f",{HEADER.replace('gene', 'id')}\n1,{ROW1}\n2,{ROW2}\n",
    "row counter saved twice": f",Unnamed: 0,{HEADER}\n0,0,{ROW1}\n1,1,{ROW2}\n",
    "decimal commas": EUROPEAN,
    "thousands points": EUROPEAN.replace("1234", "1.234"),
    "thousands spaces": EUROPEAN.replace("1234", "1\u00a0234"),
    "thousands commas": CLEAN.replace("1234.25", '"1,234.25"'),
    "BOM": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "title": "Counts by gene, for A-TP1 and the rest\n\n" + CLEAN,
    "padded title": "Counts,,,,\n,,,,\n" + CLEAN,
    "empty rows": f"\n{HEADER}\n\n{ROW1}\n   \n,,,,\n{ROW2}\n,,\n\n",
    "stray spaces": CLEAN.replace(",", " , "),
    "spaces before quotes": '"gene", ' + R_NAMES.replace(",", ", ") + R_ROWS.replace(",2,", ', "2",'),
    "all of them": "\ufeffMy counts\r\n\r\n" + EUROPEAN.replace(";", "; ").replace("\n", "\r\n;;;;\r\n"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators below": f"{HEADER}\n{ROW1},\n{ROW2},\n",
    "trailing separator above": f"{HEADER},\n{ROW1}\n{ROW2}\n",
    "QIIME": "# Constructed from biom file\n" + CLEAN.replace(",", "\t").replace("gene", "#OTU ID"),
    "totals": CLEAN + "Total,6.5,8,10,1238.25\n",
    "HTSeq tallies": CLEAN + "__no_feature,9,9,9,9\n__ambiguous,1,1,1,1\n",
    "ids last": "A-TP1,A-TP2,B-TP1,B-TP2,id\n1.5,2,3,4,g1\n5,6,7,1234.25,g2",
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_load_reads_text_dialects(dialect):
    dataset = load(write_file(DIALECTS[dialect]), **MATRIX)
    assert dataset.values.tolist() == CLEAN_VALUES
    assert dataset.labels == (("g1", "g2"), ("A", "B"), ("TP1", "TP2"))


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet"])
def test_load_preserves_label_text(suffix):
    names = ["NA", "nan", "null", "007", "7", "1.10", "1.1", "1E5", "SEPT2", 'a,"b"', "<b>é"]
    values = np.random.default_rng(0).random((len(names), len(names), 2)).round(6)
    frame = make_tidy_frame(values, [names, names, ["01", "02"]])
    getattr(frame, "to_excel" if suffix == "xlsx" else f"to_{suffix}")(f"data.{suffix}")
    dataset = load(f"data.{suffix}", **TIDY)
    assert sorted(dataset.labels[0]) == sorted(dataset.labels[1]) == sorted(names)
    assert dataset.labels[2] == ("01", "02")
    indices = [names.index(name) for name in dataset.labels[0]]
    np.testing.assert_array_equal(dataset.values, values[indices][:, indices])


@pytest.mark.parametrize("text", [CLEAN, EUROPEAN])
@pytest.mark.parametrize("cell", ["NA", "NaN", "", " ", "#N/A"])
def test_load_reads_missing_value_tokens(text, cell):
    values = load(write_file(text.replace("6", cell)), **MATRIX).values
    np.testing.assert_array_equal(values.ravel(), [1.5, 2, 3, 4, 5, np.nan, 7, 1234.25])


def write_times(times):
    values = np.arange(4 * len(times)).reshape(2, 2, -1) + 0.5
    make_tidy_frame(values, [["g1", "g2"], ["A", "B"], times])[::-1].to_csv("data.csv", index=False)
    return values


@pytest.mark.parametrize(
    "times",
    [
        ["TP1", "TP2", "TP10"],
        ["3", "6", "10"],
        ["-7", "-1", "1e-3", "0.25", "0.5"],
        ["0.25h", "0.5h", "1h", "1.5h", "12h"],
        ["2023-12-31", "2024-01-02", "2024-10-01"],
        ["31/12/2023", "02/01/2024", "01/10/2024"],
        ["12/31/2023", "1/2/2024", "10/1/2024"],
        ["31 Dec 2023", "2 Jan 2024", "1 Apr 2024"],
        ["Jan", "Mar", "Aug"],
    ],
)
def test_load_sorts_times_naturally(times):
    values = write_times(times)
    dataset = load("data.csv", **TIDY)
    assert dataset.labels[2] == tuple(times)
    np.testing.assert_array_equal(dataset.values, values)


@pytest.mark.parametrize("times", [["pre", "mid", "post"], ["02/01/2024", "01/02/2024"]])
def test_order_overrides_sorting(times):
    values = write_times(times)
    np.testing.assert_array_equal(load("data.csv", order={"time": times}, **TIDY).values, values)
    assert f"`order` for time lacks '{times[0]}'" in get_error("data.csv", order={"time": times[1:]}, **TIDY)


def test_load_rejects_ambiguous_dates():
    write_times(["02/01/2024", "01/02/2024"])
    assert "day first or month first" in get_error("data.csv", **TIDY)


def test_load_reads_featurecounts_output():
    bams = [f"/runs/{name}.sorted.bam" for name in HEADER.split(",")[1:]]
    comment = '# Program:featureCounts v2.0.1; Command:"featureCounts" ' + " ".join(f'"{bam}"' for bam in bams)
    annotations = ["Chr", "Start", "End", "Strand", "Length"]
    rows = [row.replace(",", ",c1;c1,1;9,5;20,+;+,17,", 1).split(",") for row in (ROW1, ROW2)]
    write_file("\n".join([comment, *map("\t".join, [["Geneid", *annotations, *bams], *rows])]), "counts.txt")
    assert "does not match 'Length'" in get_error("counts.txt", **MATRIX)
    assert load("counts.txt", ignore=annotations, **MATRIX).values.tolist() == CLEAN_VALUES


@pytest.mark.parametrize("name", ["A-TP1", "B-TP1"])
@pytest.mark.parametrize("dialect", ["CRLF", "write.csv", "ids last", "row counter"])
def test_matrix_rejects_unmatched_column(dialect, name):
    misnamed = name.replace("-", ".")
    assert f"'{misnamed}'" in get_error(write_file(DIALECTS[dialect].replace(name, misnamed)), **MATRIX)


def test_pattern_does_not_match_ids_or_values():
    write_file("gene.id,A.1,A.2\nENSG1.5,1.5,2.5\nENSG2.1,3.5,4.5\n")
    dataset = load("data.csv", modes=MODES, columns=r"(?P<colony>\w+)\.(?P<time>\w+)")
    assert dataset.labels == (("ENSG1.5", "ENSG2.1"), ("A",), ("1", "2"))


def test_load_normalizes_unicode_labels():
    assert load(write_file("colony,time,g1\n\u00e9,1,1.5\ne\u0301,2,2.5\n"), **SAMPLES).samples == ("\u00e9",)


def test_workbook_reads_merged_cells_dates_and_errors():
    days = pd.to_datetime(["2024-01-13", "2024-02-01"])
    frame = make_tidy_frame(np.array(CLEAN_VALUES), [["g1", "g2"], [602, 603], days]).set_index(MODES)
    frame.to_excel("data.xlsx", merge_cells=True)
    dataset = load("data.xlsx", **TIDY)
    assert dataset.values.tolist() == CLEAN_VALUES
    assert dataset.labels[1:] == (("602", "603"), ("2024-01-13", "2024-02-01"))
    frame.astype(object).replace(3, "#DIV/0!").to_excel("data.xlsx")
    assert "row 4, column 'count': '#DIV/0!' is not a number" in get_error("data.xlsx", **TIDY)


def test_parquet_reads_typed_columns():
    frame = pd.DataFrame({"colony": pd.Categorical(["A", "A"]), "time": [3.0, 10.0], "tags": [[1], [2]]})
    frame = frame.assign(g1=np.float32([0.5, 1]), g2=pd.array([2, None]), g3=["3", "NA"], g4=None)
    frame.to_parquet("data.parquet")
    assert "row 1, column 'tags': '[1]' is not a number" in get_error("data.parquet", **SAMPLES)
    dataset = load("data.parquet", ignore="tags", **SAMPLES)
    np.testing.assert_array_equal(dataset.values[:, 0], [[0.5, 1], [2, np.nan], [3, np.nan]])
    assert dataset.labels == (("g1", "g2", "g3"), ("A",), ("3", "10"))


def test_matrix_reads_numeric_ids_under_blank_header():
    dataset = load(write_file(CLEAN.replace("gene", "").replace("g", "")), **MATRIX)
    assert (dataset.labels[0], dataset.values.tolist()) == (("1", "2"), CLEAN_VALUES)


def test_load_treats_absent_cells_as_missing():
    dataset = load(write_file("gene,A-TP1,A-TP2,B-TP1\ng1,1.5,2,3\n"), **MATRIX)
    np.testing.assert_array_equal(dataset.values, [[[1.5, 2], [3, np.nan]]])
    dataset = load(write_file("gene,colony,time,count\ng1,A,1,0.5\ng1,A,2,2\ng2,A,1,3\n"), **TIDY)
    np.testing.assert_array_equal(dataset.values, [[[0.5, 2]], [[3, np.nan]]])
    assert "missing, not zero" in dataset.notes[0]


@pytest.mark.parametrize(
    ("text", "keys", "message"),
    [
        (
            "gene,colony,time,count\ng1,A,1,1\ng1,A,2,2\n\ng1,A,1,3\n",
            TIDY,
            "gene 'g1', colony 'A', time '1': data.csv, line 2 and line 5",
        ),
        ("colony,time,g1\nA,1,1\nA,2,2\nA,1,3\n", SAMPLES, "data.csv, line 2 and data.csv, line 4"),
        (CLEAN + ROW1, MATRIX, "the gene 'g1' (the first at line 2 and line 4)"),
        (CLEAN.replace("B-TP2", "B-TP1"), MATRIX, "more than one column is named 'B-TP1'"),
        (CLEAN.replace("B-TP2", "B-TP1.1"), MATRIX, "column 'B-TP1' and data.csv, column 'B-TP1.1'"),
        ("colony,time,g1,g1\nA,1,1,2\n", SAMPLES, "more than one column is named 'g1'"),
        ("gene,colony,time,count,count\ng1,A,1,1,2\n", TIDY, "more than one column is named 'count'"),
        ("colony,time,g1\nA,TP1,1\nA,TP2,2\nB,tp1,3\nB,TP2,4\n", SAMPLES, "time labels 'TP1', 'tp1'"),
        ("colony,time,g1\nA,3,1\nA,6,2\nB,3.0,3\nB,6,4\n", SAMPLES, "time labels '3', '3.0'"),
        ("colony,time,g1\nA,1,1\n,2,2\n", SAMPLES, "line 3, column 'colony': the label is blank"),
        ("colony,time,arm,g1\nA,1,x,1\nA,2,y,2\n", SAMPLES | {"group": "arm"}, "colony 'A' is in group 'y'"),
        ("gene,colony,time,arm,count\ng1,A,1,x,1\ng2,A,1,X,2\n", TIDY | {"group": "arm"}, "in group 'X'"),
        ("gene,colony,time,counts\ng1,A,1,1\n", TIDY, "no column 'count'. Did you mean 'counts'?"),
        (CLEAN, MATRIX | {"ignore": "Length"}, "`ignore` lists a column that is not there"),
        (CLEAN + "g3,1,2\n", MATRIX, "line 4: this row has 3 fields, and the header on line 1 has 5"),
        (CLEAN.replace("1.5", "1,5"), MATRIX, "line 2: this row has 6 fields"),
        (
            'colony,time,g1,n\nA,1,1,\nA,2,1,"x\nB,1,1,\n',
            SAMPLES | {"ignore": "n"},
            "line 3: a quote is opened",
        ),
        (EUROPEAN.replace(";2;", ";2.5;"), MATRIX, "'2.5' has another decimal mark"),
        (HEADER + "\n", MATRIX, "no rows of data"),
        ("", MATRIX, "no table in this file"),
        (CLEAN.encode("utf-16"), MATRIX, "Save it as UTF-8"),
        (
            CLEAN.encode() + b"".join(b"x%d,1,2,3,4\n" % n for n in range(2000)) + b"\xe9,1,2,3,4",
            MATRIX,
            "UTF-8",
        ),
    ],
    ids=lambda value: "" if isinstance(value, dict) else str(value)[:20],
)
def test_load_error_names_cause(text, keys, message):
    assert message in get_error(write_file(text), **keys)


@pytest.mark.parametrize(
    ("cell", "problem"),
    [
        ("inf", "is not finite"),
        ("high", "is not a number"),
        ("#DIV/0!", "is not a number"),
        ("-6", "is negative"),
    ],
)
def test_load_error_locates_invalid_value(cell, problem):
    write_file(f'Title\n\n{HEADER}\n"g\n1",1,2,3,4\n,,,,\n\n{ROW2.replace("6", cell)}\n')
    message = get_error("data.csv", preprocess={"transform": "log2cpm"}, **MATRIX)
    assert message.startswith(f"data.csv, line 8, column 'A-TP2': '{cell}' {problem}")


@pytest.mark.parametrize(("mark", "delimiter"), [(",", "\t"), (",", ";"), (".", ";")])
def test_load_requires_decimal_for_ambiguous_numbers(mark, delimiter):
    write_file(f"gene|A-TP1|A-TP2\ng1|1{mark}234|56\n".replace("|", delimiter))
    assert f"line 2, column 'A-TP1': '1{mark}234' may hold" in get_error("data.csv", **MATRIX)
    for decimal in ".,":
        first = load("data.csv", decimal=decimal, **MATRIX).values[0, 0, 0]
        assert first == (1.234 if decimal == mark else 1234)


def test_load_joins_files_on_shared_features():
    write_file("gene,A-TP1,A-TP2\ng2,5,6\ng1,1.5,2\ng3,0,0\n", "a.csv")
    write_file("id\tB-TP1\tB-TP2\ng1\t3\t4\ng4\t0\t0\ng2\t7\t1234.25\n", "b.tsv")
    dataset = load(["a.csv", "b.tsv"], **MATRIX)
    assert dataset.values.tolist() == CLEAN_VALUES
    assert dataset.notes == ("2 files were joined on 2 shared features; 2 that some file lacks were left out.",)
    assert "no gene is in every file" in get_error(["a.csv", write_file("id,B-TP1\nx,1\n")], **MATRIX)


def test_sample_sheet_validates_rows():
    keys = {"path": write_file(CLEAN), "modes": MODES, "samples": "sheet.csv"}
    write_file(SHEET + "C-TP1,C,TP1\n", "sheet.csv")
    assert load(keys).values.tolist() == CLEAN_VALUES
    assert "lists 'C-TP1', which the data lack" in load(keys).notes[0]
    write_file(SHEET.replace("B-TP1,B,TP1\n", ""), "sheet.csv")
    assert "column 'library' of sheet.csv lacks 'B-TP1'" in get_error(keys)
    write_file(SHEET + "B-TP1,B,TP3\n", "sheet.csv")
    assert "more than one row has the sample name 'B-TP1'" in get_error(keys)
    pd.read_csv(write_file(SHEET, "sheet.csv")).iloc[:, ::-1].to_csv("sheet.csv", index=False)
    assert load(keys).values.tolist() == CLEAN_VALUES
    write_file(SHEET.replace("time", "day"), "sheet.csv")
    assert "sheet.csv: there is no column 'time'" in get_error(keys)


def test_load_drops_empty_slices():
    dataset = load(write_file(f"{HEADER},C-TP1\n{ROW1},NA\ng3,,,,,\n{ROW2},NA\n"), **MATRIX)
    assert (dataset.values.tolist(), dataset.samples) == (CLEAN_VALUES, ("A", "B"))
    assert [note.rpartition(": ")[2] for note in dataset.notes] == ["gene 'g3'.", "colony 'C'."]


def test_samples_layout_skips_totals_and_row_names():
    dataset = load(write_file(",Colony,TIME,g1,g2,Total\n7,A,1,1.5,2,3.5\n9,A,2,3,4,7\n"), **SAMPLES)
    assert dataset.labels[0] == ("g1", "g2")


def test_tidy_keeps_feature_named_total():
    make_tidy_frame(np.ones((2, 2, 2)), [["IgG", "Total"], ["A", "B"], [1, 2]]).to_csv("data.csv", index=False)
    assert load("data.csv", **TIDY).values.tolist() == np.ones((2, 2, 2)).tolist()


def test_samples_layout_reads_wide_table():
    values = np.random.default_rng(0).normal(size=(4, 16000))
    rows = pd.MultiIndex.from_product([["A", "B"], [1, 2]], names=MODES[1:])
    pd.DataFrame(values, rows).to_csv("data.csv")
    np.testing.assert_array_equal(load("data.csv", **SAMPLES).values, values.T.reshape(-1, 2, 2))


@pytest.mark.parametrize("name", ["data.csv.gz", "data.xlsx", "data.parquet", "data.nc", "data.npy"])
def test_load_rejects_corrupt_file(name):
    keys = {} if name.endswith((".nc", ".npy")) else MATRIX
    assert get_error(write_file(gzip.compress(CLEAN.encode())[:30], name), **keys).startswith(f"{name}: cannot be read")


def test_load_suggests_similar_file_name():
    write_file(CLEAN, "counts.csv")
    assert get_error("count.csv", **MATRIX) == "count.csv: there is no such file. Did you mean 'counts.csv'?"
