"""Annotation, the formats of gene sets, and enrichment."""

import gzip
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from context_helpers import make_dataset, make_model, make_study
from scipy import stats

from rankpick import InputError, enrich, leading_sets, load_context, member_table
from rankpick.context.features import make_display_names

# Genes 0 to 14 are up and 15 to 24 down. Genes 55 to 59 are in no set, and 60 and above are not modelled.
SETS = {
    "first [GO:0000001]": [*range(13), 30, 70, 71],
    "part of it, mostly [GO:0000002]": [*range(10), 31],
    "second [GO:0000003]": [*range(15, 25), 32],
    "the rest [GO:0000004]": [13, 14, *range(25, 55)],
    "too small [GO:0000005]": [0, 1, 2, *range(72, 90)],
}
PAIRS = pd.DataFrame([(name, f"g{gene}") for name, genes in SETS.items() for gene in genes], columns=["term", "gene"])
GMT = "".join("\t".join([name, "", *rows.gene]) + "\n" for name, rows in PAIRS.groupby("term"))


def enrich_from_files(tmp_path, files, **keys):
    for name, text in files.items():
        (tmp_path / name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    dataset, model = make_study(np.linspace(-1, 1, 12))
    return enrich(model, load_context(dataset, **keys))


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_enrich_equals_fisher_test_on_annotated_background(tmp_path):
    table = enrich_from_files(tmp_path, {"s.gmt": GMT}, gene_sets="s.gmt")
    assert len(table) == 8
    for row in table.itertuples():
        members = set(range(15) if row.direction == "up" else range(15, 25))
        inside = set(SETS[row.set]) & set(range(55))
        cells = [[len(members & inside), len(members - inside)], [len(inside - members), 55 - len(members | inside)]]
        assert row.p == pytest.approx(stats.fisher_exact(cells, alternative="greater").pvalue, rel=1e-9, abs=0)
        assert (row.size, row.fold) == (len(inside), pytest.approx(cells[0][0] / len(members) / (len(inside) / 55)))
        assert row.features == "; ".join(f"g{gene}" for gene in sorted(members & inside))
    assert table.q.tolist() == pytest.approx(stats.false_discovery_control(table.p))
    assert leading_sets(table)[["set", "direction", "similar"]].to_numpy().tolist() == [
        ["second [GO:0000003]", "down", 0],
        ["first [GO:0000001]", "up", 1],
    ]


def test_enrich_corrects_across_components(tmp_path):
    alone = enrich_from_files(tmp_path, {"s.gmt": GMT}, gene_sets="s.gmt")
    genes = np.c_[make_study(np.ones(12))[1].loadings["gene"], np.arange(60) % 5 == 0]
    dataset, model = make_study(np.c_[np.linspace(-1, 1, 12), np.linspace(1, -1, 12) ** 3], np.ones((3, 2)), genes)
    table = enrich(model, load_context(dataset, gene_sets="s.gmt"))
    assert table.q[table.component == 1].tolist() == pytest.approx(np.maximum(alone.q, 2 * alone.q.min()), abs=0)


UNIPROT = PAIRS.groupby("gene").term.agg("; ".join).rename("Gene Ontology (GO)").rename_axis("Entry").to_csv(sep="\t")
SYMBOLS = "gene,symbol\n" + "".join(f"g{n},Sym{n}\n" for n in range(60))
GAF_ROWS = [
    ["DB", f"P{gene}", gene, qualifier, term, "REF", "IEA", "", "P", "", "", "protein", "taxon:1", "20240101", "DB"]
    for qualifier, rows in [("involved_in", PAIRS), ("NOT|involved_in", PAIRS.assign(gene="g59"))]
    for term, gene in rows.to_numpy()
]
GAF = "!gaf-version: 2.2\n" + "".join("\t".join(row) + "\n" for row in GAF_ROWS)
BIOMART = PAIRS[["gene", "term"]].set_axis(["Gene stable ID", "GO term name"], axis=1).to_csv(index=False)


@pytest.mark.parametrize(
    ("files", "keys"),
    [
        ({"s.gmt.gz": "\ufeff" + GMT.replace("\n", "\t\t\r\n\r\n")}, {}),
        ({"s.csv": PAIRS.to_csv(index=False)}, {}),
        ({"s.csv": PAIRS[["gene", "term"]].assign(evidence="IEA").to_csv(sep=";")}, {}),
        ({"s.tsv": PAIRS.to_csv(index=False, header=False, sep="\t")}, {}),
        ({"s.tsv": UNIPROT}, {}),
        ({"s.txt": GMT}, {}),
        ({"s.gaf.gz": GAF}, {}),
        ({"mart_export.txt": BIOMART}, {}),
        ({"unused": ""}, {"gene_sets": PAIRS}),
        ({"unused": ""}, {"gene_sets": PAIRS.groupby("term").gene.agg(set).to_dict()}),
        ({"unused": ""}, {"annotation": PAIRS, "gene_sets": "term"}),
        ({"a.tsv": UNIPROT}, {"annotation": "a.tsv", "gene_sets": "gene ontology (go)"}),
        ({"a.csv": PAIRS.to_csv(index=False)}, {"annotation": "a.csv", "gene_sets": "term"}),
        ({"s.gmt": GMT.replace("\tg", "\tSYM"), "a.csv": SYMBOLS}, {"annotation": "a.csv"}),
    ],
)
def test_gene_sets_give_same_table_in_every_format(tmp_path, files, keys):
    expected = enrich_from_files(tmp_path, {"clean.gmt": GMT}, gene_sets="clean.gmt")
    table = enrich_from_files(tmp_path, files, **{"gene_sets": next(iter(files))} | keys)
    pd.testing.assert_frame_equal(table.drop(columns="source"), expected.drop(columns="source"))


def test_gene_sets_without_matches_raise(tmp_path):
    with pytest.raises(InputError, match=r"none of the 60 modelled features.*data have 'g0'.*file has 'X0'"):
        enrich_from_files(tmp_path, {"s.gmt": GMT.replace("\tg", "\tX")}, gene_sets="s.gmt")
    with pytest.raises(InputError, match=r"neither a file nor a column.*Did you mean 'symbol'"):
        enrich_from_files(tmp_path, {"a.csv": SYMBOLS}, annotation="a.csv", gene_sets="symbl")
    with pytest.raises(InputError, match=r"no row names a gene.*data have 'g0'.*has 'X1'"):
        enrich_from_files(tmp_path, {"a.csv": "gene,name\nX1,a\nX2,b\n"}, annotation="a.csv")


def test_gene_sets_report_coverage_and_sizes(tmp_path):
    (tmp_path / "s.gmt").write_text(GMT)
    context = load_context(make_dataset(), gene_sets="s.gmt")
    assert "hold 55 of the 60 modelled features" in context.notes[0]
    assert context.notes[1].endswith("4 of 5.")
    narrow = load_context(make_dataset(), gene_sets="s.gmt", set_sizes=[40, 50])
    assert [finding.code for finding in narrow.findings] == ["no_testable_sets"]


def test_member_table_names_members_strongest_first(tmp_path):
    (tmp_path / "a.csv").write_text("id,name,note\ng1,Beta,x\ng0,Alpha,\n")
    dataset, model = make_study(np.arange(12), genes=[0.5, -2, 1, 0])
    table = member_table(model, load_context(dataset, annotation="a.csv"))
    assert table[["feature", "direction", "name"]].to_numpy().tolist() == [
        ["g1", "down", "Beta"],
        ["g2", "up", "g2"],
        ["g0", "up", "Alpha"],
    ]
    assert table.note[0] == "x"


def test_display_names_use_finest_known_rank():
    lineages = ["k__Bacteria; f__Lachnospiraceae; g__; s__", "k__Bacteria; g__Bacteroides; s__fragilis", None]
    names = make_display_names(pd.DataFrame({"Taxon": lineages}, ["a", "b", "c"]))
    assert names.tolist() == ["Lachnospiraceae", "Bacteroides fragilis", "c"]


def test_gene_sets_and_annotation_match_any_id_of_a_protein_group():
    dataset = make_dataset(values=np.ones((3, 12, 3)))
    dataset = replace(dataset, labels=(("P1;P2", "P3", "P4;P5"), *dataset.labels[1:]))
    annotation = pd.DataFrame({"Entry": ["P2", "P3"], "name": ["Beta", "Gamma"]})
    context = load_context(dataset, annotation=annotation, gene_sets={"both": ["P2", "P4", "P5"]}, set_sizes=[1, 5])
    assert context.names.tolist() == ["Beta", "Gamma", "P4;P5"]
    assert context.gene_sets[0].features.tolist() == [0, 2]


def test_display_names_come_from_the_dataset_without_an_annotation():
    dataset = make_dataset(values=np.ones((2, 12, 3)))
    dataset = replace(dataset, annotation=pd.DataFrame({"feature_name": ["B", "A"]}, ["g1", "g0"]))
    assert load_context(dataset).names.tolist() == ["A", "B"]


def test_enrich_is_not_misled_by_means_that_the_response_shifts():
    rng = np.random.default_rng(0)
    genes = np.where(rng.random((1000, 1)) < 0.3, rng.choice([-2.0, 2.0], (1000, 1)), 0)
    dataset, model = make_study(np.ones(12), genes=genes, noise=0.5)
    dataset.values[:] += np.linspace(2, 12, 1000)[:, None, None]
    sets = {f"high {n}": [f"g{gene}" for gene in rng.choice(range(800, 1000), 100, replace=False)] for n in range(50)}
    table = enrich(model, load_context(dataset, gene_sets=sets | {"all": dataset.labels[0]}))
    assert (table.p < 0.05).mean() <= 0.05


def test_enrich_matches_background_for_expression_level():
    rng = np.random.default_rng(0)
    levels = np.sort(rng.normal(8, 2, 2000))
    genes = (rng.random(2000) < np.linspace(0, 0.7, 2000) ** 2)[:, None] * 1.0
    dataset = make_dataset(values=levels[:, None, None] + rng.normal(size=(2000, 12, 3)))
    sets = {f"high {n}": rng.choice(np.arange(1600, 2000), 80, replace=False) for n in range(200)}
    sets |= {"real": rng.choice(np.flatnonzero(genes), 30, replace=False), "all": range(2000)}
    context = load_context(dataset, gene_sets={name: [f"g{n}" for n in rows] for name, rows in sets.items()})
    table = enrich(make_model(dataset, [genes, np.ones((12, 1)), np.ones((3, 1))]), context).set_index("set")
    high = table.drop("real")
    assert np.median(stats.hypergeom.sf(high.overlap - 1, 2000, 80, genes.sum())) < 1e-4
    assert (high.p < 0.05).mean() <= 0.05
    assert table.index[table.q < 0.05].tolist() == ["real"]


def test_enrich_p_values_equal_scipy_for_large_sets():
    rng = np.random.default_rng(0)
    dataset, model = make_study(np.linspace(-1, 1, 12), genes=np.arange(3000) < 900, noise=1)
    sets = {f"set {n}": rng.choice(rng.integers(1000, 3000), rng.integers(10, 500), replace=False) for n in range(40)}
    sets = {name: [f"g{gene}" for gene in genes] for name, genes in (sets | {"all": range(3000)}).items()}
    table = enrich(model, load_context(dataset, gene_sets=sets))
    assert table.p.min() < 1e-50
    expected = stats.hypergeom.sf(table.overlap - 1, 3000, table["size"], 900)
    assert table.p.to_numpy() == pytest.approx(expected, rel=1e-9, abs=0)


@pytest.mark.parametrize(("name", "separator"), [("sets.csv", ","), ("sets.tsv", "\t")])
def test_gene_sets_are_read_from_a_column_each(name, separator):
    expected = {f"s{index}": list(range(7 * index, 8 * index + 3)) for index in range(7)}
    columns = {key: pd.Series(genes).map("g{}".format) for key, genes in expected.items()}
    pd.DataFrame(columns).to_csv(name, sep=separator, index=False)
    (sets,) = load_context(make_dataset(), gene_sets=name, set_sizes=[2, 50]).gene_sets
    assert {key: sorted(sets.features[sets.sets == index]) for index, key in enumerate(sets.names)} == expected


def test_gene_sets_in_comma_separated_rows_are_refused(tmp_path):
    (tmp_path / "sets.csv").write_text("a,na,g1,g2,g3\nb,na,g4,g5,g6\n")
    with pytest.raises(InputError, match="first row lists features"):
        load_context(make_dataset(), gene_sets="sets.csv")
