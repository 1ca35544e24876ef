"""Files as quantification pipelines write them: sheets, wildcards, aggregation, label order and placeholders."""

import tracemalloc
from pathlib import Path

import h5netcdf
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse
from io_helpers import CLEAN, CLEAN_VALUES, MATRIX, MODES, SAMPLES, TIDY, get_error, make_tidy_frame, write_file

from rankpick.config.data import Preprocess
from rankpick.io.assembly import assemble_dataset
from rankpick.io.dataset import ReadOptions
from rankpick.loading import load, read_measurements

LIBRARIES = ["A-TP1", "A-TP2", "B-TP1", "B-TP2"]
SHEET = pd.DataFrame({"library": LIBRARIES, "colony": list("AABB"), "time": ["TP1", "TP2"] * 2})
BY_SHEET = {"modes": MODES, "samples": SHEET}
COUNTS = np.random.default_rng(0).poisson(np.geomspace(2, 500, 100)[:, None], (100, 4)).astype(float)


def make_matrix(values):
    return pd.DataFrame(values, pd.Index([f"g{row}" for row in range(len(values))], name="gene"), LIBRARIES)


def read_dataset(source, *, as_block=False, strict=True, **keys):
    options = ReadOptions(Preprocess(), as_block=as_block, strict=strict)
    return assemble_dataset(read_measurements({"path": source, **keys}, options))


def test_sheet_matches_names_mangled_by_r():
    sheet = SHEET.assign(library=["1 a", "1 b", "2-a", "2-b"])
    dataset = load(write_file("gene,X1.a,X1.b,X2.a,X2.b\n" + CLEAN.partition("\n")[2]), modes=MODES, samples=sheet)
    assert dataset.values.tolist() == CLEAN_VALUES
    assert "'X1.a' to '1 a'" in dataset.notes[0]


def test_sheet_rejects_ambiguous_name():
    sheet = pd.concat([SHEET, SHEET[:1]]).assign(library=["a-TP1", *LIBRARIES[1:], "A-tp1"])
    assert "'A-tp1', 'a-TP1'" in get_error(write_file(CLEAN), modes=MODES, samples=sheet)


def test_sheet_merges_lanes():
    lanes = pd.concat([SHEET.assign(lane=lane, site=list("xxyy")) for lane in ("L1", "L2")])
    dataset = load(write_file(CLEAN), modes=MODES, samples=lanes[lanes.columns[::-1]])
    assert dataset.values.tolist() == CLEAN_VALUES
    assert dataset.libraries.to_dict("list") == {"site": list("xxyy"), "library": LIBRARIES}
    assert "They differ in 'lane'" in dataset.notes[0]


def test_sheet_of_subjects_gives_groups():
    subjects = pd.DataFrame({"colony": ["B", "A"], "site": ["y", "x"]})
    tidy = make_tidy_frame(np.array(CLEAN_VALUES), [["g1", "g2"], ["A", "B"], ["TP1", "TP2"]])
    for source, keys in ((tidy, TIDY), (write_file(CLEAN), MATRIX)):
        assert load(source, samples=subjects, group="site", **keys).groups == ("x", "y")
        assert "no row for 'A" in get_error(source, samples=subjects[:1], group="site", **keys)


def test_sheet_requires_row_or_exclusion():
    tidy = pd.DataFrame({"gene": "g1", "id": [*LIBRARIES, "CONTROL"], "count": [1.5, 2, 3, 4, 9]})
    assert "has no row for 'CONTROL'" in get_error(tidy, samples=SHEET, **TIDY)
    assert load(tidy, samples=SHEET, exclude="CONTROL", **TIDY).values.tolist() == CLEAN_VALUES[:1]
    assert "no column has the sample ids" in get_error(tidy.assign(id=list("vwxyz")), samples=SHEET, **TIDY)


def test_sheet_rejects_conflict_with_data():
    swapped = SHEET.assign(colony=list("ABAB"))
    assert "the sheet has 'B' where the data have 'A'" in get_error(write_file(CLEAN), samples=swapped, **MATRIX)


def test_wildcard_reads_files_without_header():
    for name, (first, second) in zip(LIBRARIES, np.reshape(CLEAN_VALUES, (2, 4)).T, strict=True):
        write_file(f"g1\t{first}\ng2\t{second}\n__no_feature\t9\n", f"{name}.htseq.txt")
        write_file(f"N_unmapped\t9\t9\t9\ng1\t3\t{first}\t0\ng2\t3\t{second}\t0\n", f"{name}_ReadsPerGene.tab")
    for keys in (MATRIX, BY_SHEET):
        assert load("*.htseq.txt", **keys).values.tolist() == CLEAN_VALUES
        assert load("*_ReadsPerGene.tab", value=3, **keys).values.tolist() == CLEAN_VALUES
        assert "Name the one to read as `value`" in get_error("*_ReadsPerGene.tab", **keys)
    assert "neither this path nor a column name" in get_error("*.tab", **BY_SHEET)
    assert "no file matches" in get_error("*.sf", **MATRIX)


def test_wildcard_reads_one_matrix_per_sample():
    values = np.random.default_rng(0).normal(size=(3, 2, 2)).round(3)
    for index, name in enumerate(["lake", "river"]):
        pd.DataFrame(values[:, index], [300, 302.5, 305], [250, 255]).to_csv(f"eem_{name}.csv")
    modes, sheet = ["emission", "sample", "excitation"], pd.DataFrame({"file": ["eem_lake.csv", "eem_river.csv"]})
    for keys in ({"columns": r"eem_(?P<sample>\w+)"}, {"samples": sheet.assign(sample=["lake", "river"])}):
        dataset = load("eem_*.csv", modes=modes, **keys)
        np.testing.assert_array_equal(dataset.values, values)
        assert dataset.labels[1:] == (("lake", "river"), ("250", "255"))


def test_wildcard_keeps_features_absent_from_some_files():
    for name in LIBRARIES:
        write_file("gene,count\ng1,1.5\n" + ("g2,2.5\n" if name == "A-TP2" else ""), f"{name}.csv")
    keys = MATRIX | TIDY
    np.testing.assert_array_equal(load("*.csv", **keys).values[1].ravel(), [np.nan, 2.5, np.nan, np.nan])
    assert load("*.csv", absent="zero", **keys).values[1].ravel().tolist() == [0, 2.5, 0, 0]


def test_wildcard_joins_matrices_by_header():
    write_file("gene,A-TP1,A-TP2\ng1,1.5,2\ng2,5,6\n", "counts_1.csv")
    write_file("gene,B-TP1,B-TP2\ng1,3,4\ng2,7,1234.25\n", "counts_2.csv")
    for keys in (MATRIX, BY_SHEET):
        assert load("counts_*.csv", **keys).values.tolist() == CLEAN_VALUES


@pytest.mark.parametrize("ignore", [["*_pct", "tax?id"], "*"])
def test_ignore_accepts_wildcards(ignore):
    frame = make_matrix(np.reshape(CLEAN_VALUES, (2, 4))).assign(tax_id=[5, 6], a_pct=0.1, b_pct=0.2)
    assert load(frame, ignore=ignore, **MATRIX).values.tolist() == CLEAN_VALUES
    assert "not there" in get_error(frame, ignore=["*_pct", "tax_id", "*_frac"], **MATRIX)


@pytest.mark.parametrize("method", ["sum", "mean"])
def test_aggregate_matches_pandas(method):
    rng = np.random.default_rng(0)
    tidy = make_tidy_frame(rng.normal(size=(4, 2, 6)), [list("abca"), ["A", "B"], [1, 1, 1, 2, 2, 3]])
    expected = tidy.groupby(MODES)["count"].agg(method).to_numpy().reshape(3, 2, 3)
    array = tidy["count"].to_numpy().reshape(4, 2, 6)
    names = [f"{colony}-TP{time}.{run}" for colony in "AB" for run, time in enumerate([1, 1, 1, 2, 2, 3])]
    matrix = pd.DataFrame(array.reshape(4, -1), list("abca"), names)
    array_keys = {"labels": [list("abca"), ["A", "B"], [1, 1, 1, 2, 2, 3]]}
    for source, keys in ((tidy, TIDY), (matrix, MATRIX), (array, array_keys)):
        assert "`aggregate: sum`" in get_error(source, **keys)
        np.testing.assert_allclose(load(source, aggregate=method, **keys).values, expected)


def test_aggregate_collapses_transcripts_by_annotation():
    transcripts = make_matrix(COUNTS[:4] + 0.5).set_axis(["ENST01.1", "ENST02.4", "ENST03.1", "ENST04.1"])
    annotation = write_file("tx,gene\nENST01,g2\nENST02,g1\nENST03,g2\n")
    dataset = load(transcripts, annotation=annotation, aggregate="sum", **MATRIX)
    np.testing.assert_array_equal(dataset.values.reshape(2, 4), [COUNTS[1] + 0.5, COUNTS[0] + COUNTS[2] + 1])
    assert "no gene, or several: 'ENST04.1'" in dataset.notes[0]
    assert list(dataset.sources) == [annotation]


def test_aggregate_maps_species_to_orthogroups_before_joining():
    write_file("id,A-TP1,A-TP2\na1,1,1\na2,0.5,1\na3,5,6\n", "a.csv")
    write_file("id,B-TP1,B-TP2\nb2,7,1234.25\nb1,3,4\n", "b.csv")
    groups = pd.DataFrame({"gene": ["OG1", "OG2"], "species_a": ["a1, a2", "a3"], "species_b": ["b1", "b2"]})
    dataset = load(["a.csv", "b.csv"], annotation=groups, aggregate="sum", **MATRIX)
    assert (dataset.labels[0], dataset.values.tolist()) == (("OG1", "OG2"), CLEAN_VALUES)


def make_cells(cell_count, gene_count, storage=scipy.sparse.csr_matrix):
    anndata, rng = pytest.importorskip("anndata"), np.random.default_rng(0)
    counts = scipy.sparse.random(cell_count, gene_count, 0.01 if gene_count > 100 else 0.5, rng=rng) * 9
    labels = {"donor": rng.choice(list("ABC"), cell_count), "cell_type": rng.choice(["T", "B"], cell_count)}
    cells = pd.DataFrame(labels | {"mito": rng.random(cell_count)}, [f"c{row}" for row in range(cell_count)])
    return anndata.AnnData(storage(counts.ceil()), cells.assign(sex=cells["donor"].map({"A": "f", "B": "m", "C": "f"})))


@pytest.mark.parametrize("storage", [scipy.sparse.csr_matrix, scipy.sparse.csc_matrix, lambda matrix: matrix.toarray()])
@pytest.mark.parametrize("method", ["sum", "mean"])
def test_pseudobulk_matches_pandas(storage, method, monkeypatch):
    monkeypatch.setattr("rankpick.io.annotated._BLOCK_CELLS", 100)
    cells, keys = make_cells(60, 5, storage), {"modes": ["gene", "donor", "cell_type"]}
    cells.obs.loc["c0", "cell_type"] = None
    cells.write_h5ad("cells.h5ad")
    assert "`aggregate: sum`" in get_error("cells.h5ad", **keys)
    grouped = cells.to_df().drop("c1").groupby([cells.obs["donor"], cells.obs["cell_type"]])
    expected = grouped.agg(method).where(grouped.size() >= 10)
    assert 0 < expected[expected.columns[0]].isna().sum() < 6
    options = {"aggregate": method, "min_cells": 10, "exclude": "c1", "preprocess": {"transform": "none"}}
    dataset = load("cells.h5ad", **keys, **options)
    pd.testing.assert_frame_equal(
        dataset.tensor.to_series().unstack("gene").dropna(),
        expected.dropna(),
        check_names=False,
        check_index_type=False,
        check_categorical=False,
        check_like=True,
    )
    assert list(dataset.libraries) == ["sex"]


def test_pseudobulk_does_not_densify_cells():
    cells = make_cells(10_000, 2_000)
    tracemalloc.start()
    load(cells, modes=["gene", "donor", "cell_type"], aggregate="sum", preprocess={"transform": "log2cpm"})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10_000 * 2_000 * 8 / 4


def test_anndata_uses_raw_counts_category_order_and_var():
    anndata = pytest.importorskip("anndata")
    stages = pd.Categorical(["naive", "acute"] * 2, ["naive", "acute"])
    features = pd.DataFrame({"symbol": [f"S{row}" for row in range(100)]}, make_matrix(COUNTS).index)
    annotated = anndata.AnnData(COUNTS.T, SHEET.set_index("library").assign(time=stages[::-1]), features)
    annotated.raw = annotated.copy()
    annotated = annotated[:, :60].copy()
    annotated.X = np.log1p(annotated.X)
    annotated.write_h5ad("data.h5ad")
    for source in (annotated, "data.h5ad"):
        dataset = load(source, modes=MODES, preprocess={"transform": "log1p"})
        np.testing.assert_allclose(dataset.values, np.log1p(COUNTS).reshape(100, 2, 2)[:, :, ::-1])
        assert (dataset.labels[2], dataset.annotation.loc["g70", "symbol"]) == (("naive", "acute"), "S70")
        assert "'raw'" in dataset.notes[0]
        assert len(load(source, modes=MODES).values) == 60
        assert "look like logarithms" in get_error(source, modes=MODES, variable="X", preprocess={"transform": "vst"})


def test_biom_taxonomy_becomes_annotation():
    biom = pytest.importorskip("biom")
    taxonomy = [{"taxonomy": ["k__B", "g__X"]}, {"taxonomy": ["k__B", "g__Y"]}]
    table = biom.Table(np.reshape(CLEAN_VALUES, (2, 4)), ["o2", "o1"], LIBRARIES, taxonomy)
    annotation = load(write_file(table.to_json("test"), "data.biom"), **MATRIX).annotation
    assert annotation["taxonomy"].to_dict() == {"o1": "k__B; g__Y", "o2": "k__B; g__X"}


@pytest.mark.parametrize("transform", ["log2cpm", "vst", "clr"])
def test_count_transform_rejects_logged_values(transform):
    keys = MATRIX | {"preprocess": {"transform": transform}}
    assert "look like logarithms" in get_error(make_matrix(np.log2(COUNTS + 1)), **keys)
    assert load(make_matrix(COUNTS * 0.73), **keys).values.shape == (100, 2, 2)


def test_logged_value_check_accepts_percentages_and_notes_log1p():
    assert load(make_matrix(100 * COUNTS / COUNTS.sum(axis=0)), preprocess={"transform": "clr"}, **MATRIX).notes == ()
    notes = load(make_matrix(np.log2(COUNTS + 1)), preprocess={"transform": "log1p"}, **MATRIX).notes
    assert "look like logarithms" in notes[0]


@pytest.mark.parametrize("scale", [lambda values: values * 1e5, lambda values: np.log2(values * 1e5)])
def test_placeholder_zeros_require_missing_values(scale):
    values = scale(COUNTS + 1)
    values[::7, 1] = 0
    keys = MATRIX | {"preprocess": {"transform": "none"}}
    assert "`missing_values: [0]`" in get_error(make_matrix(values), **keys)
    assert np.isnan(load(make_matrix(values), missing_values=[0], **keys).values).sum() == 15
    assert (load(make_matrix(values), missing_values=[], **keys).values == 0).sum() == 15


def test_missing_values_precede_sign_check():
    keys = {"missing_values": -999, "preprocess": {"transform": "log1p"}}
    assert np.isnan(load(write_file(CLEAN.replace("6", "-999")), **MATRIX, **keys).values[1, 0, 1])
    assert np.isnan(load(np.float32([[[1, 2], [3, -9.99]]]), missing_values=[-9.99]).values[0, 1, 1])


def test_load_drops_decoys_and_unassigned_reads():
    extra = ["REV__P1", "CON__P2", "flagged", "UNMAPPED", "UNINTEGRATED|g__X", "UNGROUPED", "READS_UNMAPPED"]
    frame = make_matrix(COUNTS[:9] + 0.5).set_axis(["P3;P4", "UNMAPPED1", *extra])
    frame["Only identified by site"] = np.where(frame.index == "flagged", "+", "")
    assert load(frame, preprocess={"transform": "none"}, **MATRIX).labels[0] == ("P3;P4", "UNMAPPED1")


@pytest.mark.parametrize(
    ("features", "others"),
    [
        (["d__B;p__X", "d__B;p__Y", "d__B;__", "Unassigned;__"], ["bmi", "il6"]),
        ([*(f"ASV{number}" for number in range(20)), "Other"], ["bmi", "read_count"]),
        (["TP53", *(f"LOC{number}" for number in range(5)), "ACTB", *(f"LOC{number}" for number in range(5, 12))], []),
        ([*(f"ENSG{number}" for number in range(20)), "ERCC-00002"], []),
    ],
)
def test_samples_layout_reads_atypical_columns_as_covariates(features, others):
    values = pd.DataFrame(1.5, SHEET.index, [*features, *others])
    dataset = load(pd.concat([SHEET[MODES[1:]], values], axis=1), **SAMPLES)
    assert (set(dataset.labels[0]), list(dataset.libraries)) == (set(features), others)


def make_visit_rows(*sequences):
    rows = [(f"S{number}", label, 1.5) for number, labels in enumerate(sequences) for label in labels.split()]
    return pd.DataFrame(rows, columns=["colony", "time", "g1"])


def test_underivable_order_comes_from_rows():
    dataset = load(make_visit_rows("start end", "start middle", "middle end"), **SAMPLES)
    assert dataset.labels[2] == ("start", "middle", "end")
    assert "in the order of the input" in dataset.notes[0]


@pytest.mark.parametrize("sequences", [("start end", "end start", "start end"), ("start end", "start middle")])
def test_conflicting_or_partial_order_requires_order_key(sequences):
    rows = make_visit_rows(*sequences)
    assert "`order: {time: […]}`" in get_error(rows, **SAMPLES)
    tissues = load(rows.rename(columns={"time": "tissue"}), layout="samples", modes=["gene", "colony", "tissue"])
    assert tissues.labels[2] == tuple(sorted(set(rows["time"])))


def test_underivable_order_comes_from_sheet_and_never_from_file_names():
    sheet = SHEET.assign(time=["post", "pre"] * 2)[::-1]
    assert load(write_file(CLEAN), modes=MODES, samples=sheet).labels[2] == ("pre", "post")
    for name in ("A_pre", "A_post", "B_pre", "B_post"):
        write_file("gene,count\ng1,1.5\n", f"{name}.txt")
    assert "`order: {time: […]}`" in get_error("*.txt", columns=r"(?P<colony>\w)_(?P<time>[a-z]+)", **TIDY)


def test_workbook_skips_hidden_sheet():
    matrix = make_matrix(np.reshape(CLEAN_VALUES, (2, 4)))
    with pd.ExcelWriter("data.xlsx") as writer:
        (-matrix).to_excel(writer, sheet_name="Draft")
        matrix.to_excel(writer, sheet_name="Final")
        writer.book["Draft"].sheet_state = "hidden"
    assert load("data.xlsx", **MATRIX).values.tolist() == CLEAN_VALUES
    assert load("data.xlsx", sheet="Draft", **MATRIX).values[0, 0, 0] == -1.5


@pytest.mark.parametrize("dtype", ["f4", "i2"])
@pytest.mark.parametrize("attributes", [{"valid_range": [0, 9]}, {"valid_min": 0.0}, {"valid_range": "0, 9"}])
def test_netcdf_applies_valid_range_of_any_type(dtype, attributes):
    with h5netcdf.File("data.nc", "w") as file:
        file.dimensions = dict(zip(MODES, (1, 2, 2), strict=True))
        file.create_variable("x", MODES, data=np.array([[[1, 2], [-99, 3]]], dtype)).attrs.update(attributes)
    np.testing.assert_array_equal(load("data.nc").values.ravel(), [1, 2, np.nan, 3])


@pytest.mark.parametrize("version", [5, 7.3])
def test_matlab_reads_struct_with_samples_first(version):
    values = np.random.default_rng(0).normal(size=(4, 3, 2))
    if version == 5:
        scipy.io.savemat("data.mat", {"T": {"data": values, "size": values.shape}, "title": "EEM"})
    else:
        with h5py.File("data.mat", "w", userblock_size=512) as file:
            file.update({"T/data": values.T, "T/size": [values.shape]})
    keys = {"modes": ["sample", "emission", "excitation"], "sample_mode": "sample"}
    assert "`feature_mode`" in get_error("data.mat", **keys)
    for variable in (None, "T", "T.data"):
        dataset = load("data.mat", feature_mode="emission", variable=variable, **keys)
        np.testing.assert_array_equal(dataset.values, values.swapaxes(0, 1))
        assert dataset.modes == ("emission", "sample", "excitation")


def test_matlab_reads_file_with_opaque_variable():
    def pack_element(type_code, payload):
        return np.array([type_code, len(payload)], "<u4").tobytes() + payload + bytes(-len(payload) % 8)

    def pack_flags(class_code):
        return pack_element(6, np.array([class_code, 0], "<u4").tobytes())

    # MATLAB stores a `string` as class 17: three names and a matrix of object ids, with no dimensions.
    ids = (
        pack_flags(13) + pack_element(5, np.int32([1, 1]).tobytes()) + pack_element(1, b"") + pack_element(6, bytes(4))
    )
    names = b"".join(pack_element(1, name) for name in (b"label", b"MCOS", b"string"))
    scipy.io.savemat("data.mat", {"X": CLEAN_VALUES})
    write_file(
        Path("data.mat").read_bytes() + pack_element(14, pack_flags(17) + names + pack_element(14, ids)), "data.mat"
    )
    assert load("data.mat").values.tolist() == load("data.mat", variable="X").values.tolist() == CLEAN_VALUES


def test_geo_series_matrix_reports_empty_table():
    text = '!Series_title\t"x"\n!series_matrix_table_begin\n"ID_REF"\t"GSM1"\n!series_matrix_table_end\n'
    assert "GEO series matrix is empty" in get_error(write_file(text), **BY_SHEET)


def test_independent_unit_labels_each_entry():
    rows = make_visit_rows("1 2", "1", "1 2").assign(donor=[7, 7, 7, 9, 9], site=list("xxxyy"))
    assert load(rows, ignore="donor", **SAMPLES).units == ("S0", "S1", "S2")
    dataset = load(rows, independent_unit="Donor", **SAMPLES)
    assert (dataset.units, dataset.labels[0]) == (("7", "7", "9"), ("g1",))
    assert dataset.select(1, np.array([False, True, True]), "").units == ("7", "9")
    assert load(rows, independent_unit="site", group="site", **SAMPLES).units == ("x", "x", "y")
    pattern = r"(?P<colony>(?P<donor>[A-Z]))-(?P<time>TP\d)"
    assert load(write_file(CLEAN), modes=MODES, columns=pattern, independent_unit="donor").units == ("A", "B")


@pytest.mark.parametrize(
    ("name", "donors", "message"),
    [
        ("doner", "aabcc", "Did you mean 'donor'?"),
        ("time", "aabcc", "'time' is not one"),
        ("donor", "abbcc", "'S0' has more than one donor"),
        ("donor", ["a", "a", None, "c", "c"], "'S1' has no donor"),
        ("donor", "aaAcc", "look like one unit"),
        ("donor", "aaaaa", "none can be held out"),
    ],
)
def test_independent_unit_rejects_invalid_column(name, donors, message):
    rows = make_visit_rows("1 2", "1", "1 2").assign(donor=list(donors))
    assert message in get_error(rows, independent_unit=name, **SAMPLES)


def test_independent_unit_error_names_remedy_for_metadata_column():
    keys = MATRIX | {"independent_unit": "donor"}
    assert "If it is a column of `metadata`, give that file as `samples`" in get_error(write_file(CLEAN), **keys)
    metadata = write_file("colony,donor\nB,y\nA,x\n", "metadata.csv")
    assert load("data.csv", samples=metadata, **keys).units == ("x", "y")


def test_block_may_have_two_modes():
    matrix = pd.DataFrame(
        [[1.5, 2, 3], [4, 5, 6]], pd.Index(["g1", "g2"], name="gene"), pd.Index(list("ABC"), name="id")
    )
    sheet = pd.DataFrame({"id": list("ABC"), "site": list("xyx")})
    layouts = [
        (matrix, {}),
        (matrix, {"samples": sheet, "group": "site"}),
        (matrix.T, {"layout": "samples", "samples": sheet}),
        (matrix.stack().rename("count").to_frame(), {"value": "count"}),
        (matrix.to_numpy(), {"labels": [matrix.index, matrix.columns]}),
    ]
    for source, keys in layouts:
        dataset = read_dataset(source, as_block=True, modes=["gene", "id"], exclude="B", **keys)
        assert (dataset.values.tolist(), dataset.units, dataset.time_axis) == ([[1.5, 3], [4, 6]], ("A", "C"), None)
        assert dataset.library_names.tolist() == ["A", "C"]
        assert "three or more" in get_error(source, modes=["gene", "id"], **keys)


def test_non_strict_reading_accepts_partial_study():
    dataset = read_dataset(make_visit_rows("1", "2"), strict=False, exclude="S9", bin={"time": 5}, **SAMPLES)
    assert dataset.labels[1:] == (("S0", "S1"), ("0–5",))


def test_dataset_repr_is_one_line():
    dataset = load(write_file(CLEAN.replace("6", "NA")), **BY_SHEET)
    assert repr(dataset) == "<Dataset: 2 gene × 2 colony × 2 time; 12.5% missing; covariates 'library'>"


def test_matrix_reads_text_columns_as_annotation():
    frame = make_matrix(np.reshape(CLEAN_VALUES, (2, 4))).assign(gene_name=["Actb", "Tp53"])[::-1]
    dataset = load(write_file(frame.to_csv()), **BY_SHEET)
    assert (dataset.values.tolist(), dataset.annotation["gene_name"].tolist()) == (CLEAN_VALUES, ["Actb", "Tp53"])
    assert dataset.notes == ("Read as annotation, since they hold text: 'gene_name'.",)


@pytest.mark.parametrize(("method", "expected"), [("sum", [4, 2]), ("mean", [2, 2])])
def test_pseudobulk_skips_missing_values(method, expected):
    anndata = pytest.importorskip("anndata")
    cells = pd.DataFrame({"colony": "A", "time": 1}, ["c1", "c2"])
    annotated = anndata.AnnData(scipy.sparse.csr_matrix([[1.5, np.nan], [2.5, 2]]), cells)
    assert load(annotated, modes=MODES, aggregate=method).values.ravel().tolist() == expected
