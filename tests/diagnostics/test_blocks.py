"""Several data types on the same subjects, from tables to scores of new subjects."""

import numpy as np
import pandas as pd
import pytest

import rankpick
from rankpick.config.settings import CPSettings
from rankpick.decomposition.model_io import write_model
from rankpick.model_selection.grid_search import plan_search

SUBJECTS = [f"S{index}" for index in range(24)]
SETTINGS = {"ranks": [1, 2, 3], "lambdas": [3], "bootstraps": 2, "jobs": 1, "progress": False}
SCORES = np.random.default_rng(0).normal(size=(len(SUBJECTS), 2))


def make_table(feature_count, components, days=None, subjects=slice(None), seed=0):
    """Component k has the members 8k to 8k + 7. Without `days`, the table is a matrix."""
    rng, profiles = np.random.default_rng([seed, feature_count]), np.ones((1, 2))
    index = pd.MultiIndex.from_product([SUBJECTS[subjects]], names=["subject"])
    if days:
        profiles = np.c_[np.linspace(0.3, 1.6, len(days)), np.linspace(1.5, -1, len(days))]
        index = pd.MultiIndex.from_product([SUBJECTS[subjects], days], names=["subject", "day"])
    loadings = (np.arange(feature_count)[:, None] // 8 == np.arange(2)) * np.isin([0, 1], components)
    signal = (SCORES[subjects, None] * profiles).reshape(-1, 2) @ loadings.T
    return pd.DataFrame(rng.normal(signal, 0.3), index).add_prefix("f").reset_index()


@pytest.fixture(scope="module")
def load_tables(tmp_path_factory):
    def load(tables, **keys):
        directory, blocks = tmp_path_factory.mktemp("blocks"), {}
        for name, table in tables.items():
            table.to_csv(directory / f"{name}.csv", index=False)
            modes = ["feature", *(mode for mode in ("subject", "day") if mode in table)]
            data = {"path": str(directory / f"{name}.csv"), "layout": "samples", "modes": modes, **keys}
            blocks[name] = {"data": data, "preprocess": {"center": True}}
        return rankpick.load_blocks(blocks)

    return load


@pytest.fixture(scope="module")
def tables():
    return {
        "a": make_table(150, [0, 1], [0, 1, 2, 3], slice(5, None)),
        "b": make_table(30, [0], [0, 7, 14]),
        "c": make_table(40, [1], subjects=slice(20)),
    }


def fit_model(dataset, **keys):
    return rankpick.refit(rankpick.search(dataset, **SETTINGS | keys))


@pytest.fixture(scope="module")
def model(load_tables, tables):
    return fit_model(load_tables(tables))


def match_planted(model):
    scores = model.loadings["subject"].loc[SUBJECTS].to_numpy()[:, model.robust]
    return np.abs(np.corrcoef(SCORES.T, scores.T)[:2, 2:]).argmax(axis=1)


def test_refit_finds_the_blocks_and_members_of_each_component(model):
    assert model.robust.tolist() == [True, True]
    order = match_planted(model)
    present = {name: view.robust[order].tolist() for name, view in model.blocks.items()}
    assert present == {"a": [True, True], "b": [True, False], "c": [False, True]}
    for name, view in model.blocks.items():
        planted = np.array([int(label[1:]) // 8 for label in view.labels[0]])[:, None] == np.arange(2)
        expected, members = planted & present[name], view.members[:, order]
        assert members[expected].all()
        assert members[~expected].sum() <= 2


def test_block_variance_equals_the_share_of_a_matrix_that_is_fitted(model):
    view = model.blocks["c"]
    centered = view.dataset.values - view.dataset.values.mean(axis=1, keepdims=True)
    residuals = centered - (view.factors[0] * view.weights) @ (view.factors[1] - view.factors[1].mean(axis=0)).T
    assert view.explained.sum() == pytest.approx(1 - (residuals**2).sum() / (centered**2).sum())


def test_refit_ignores_the_units_and_the_order_of_blocks(load_tables, tables, model):
    rescaled = tables["b"].assign(**1000 * tables["b"].filter(regex="^f"))
    other = fit_model(load_tables({"c": tables["c"], "b": rescaled, "a": tables["a"]}))
    np.testing.assert_array_equal(other.members, model.members)
    np.testing.assert_allclose(other.blocks["b"].weights, 1000 * model.blocks["b"].weights, rtol=1e-3)


def test_refit_gives_one_block_the_numbers_of_one_tensor(load_tables, tables):
    dataset = load_tables({"b": tables["b"]})
    joint, plain = fit_model(dataset), fit_model(dataset.blocks["b"])
    pd.testing.assert_frame_equal(joint.component_table, plain.component_table)
    np.testing.assert_allclose(np.vstack(joint.factors), np.vstack(plain.factors), atol=1e-12)


def test_refit_keeps_its_results_beside_a_block_of_noise(load_tables, tables):
    noise = make_table(600, [], [0, 1, 2, 3])
    noisy = fit_model(load_tables(tables | {"noise": noise}))
    assert noisy.robust.sum() == 2
    assert not noisy.blocks["noise"].robust.any()


def test_refit_keeps_its_results_beside_one_very_noisy_feature(load_tables, tables, model):
    table = tables["b"].assign(f29=lambda table: np.random.default_rng(0).normal(0, 30, len(table)))
    noisy = fit_model(load_tables(tables | {"b": table}))
    assert noisy.robust.tolist() == [True, True]
    assert noisy.blocks["b"].members[:8, match_planted(noisy)[0]].all()
    assert not noisy.blocks["b"].members[29].any()


def test_transform_scores_subjects_from_some_blocks(model, tables, tmp_path):
    write_model(model, tmp_path / "model.nc")
    stored = rankpick.load_model(tmp_path / "model.nc")
    scores = stored.transform(tables, layout="samples").loc[list(model.labels[1])]
    np.testing.assert_allclose(scores, model.sample_scores, atol=1e-6)
    partial = stored.transform({"c": make_table(40, [1], seed=1)}, layout="samples").loc[SUBJECTS]
    absent, present = match_planted(model) + 1
    assert partial[absent].isna().all()
    assert abs(np.corrcoef(partial[present], SCORES[:, 1])[0, 1]) > 0.95


@pytest.mark.parametrize("cv", ["cells", "groups"])
def test_search_accepts_test_sets_that_lack_a_block(load_tables, tables, cv):
    def add_site(table):
        return table.assign(site=[f"site{int(subject[1:]) // 4}" for subject in table.subject])

    dataset = load_tables({name: add_site(table) for name, table in tables.items()}, group="site")
    search = rankpick.search(dataset, **SETTINGS | {"ranks": [1, 2], "lambdas": [0], "bootstraps": 1, "cv": cv})
    assert not search.cells.n_failed.any()
    assert search.cells.mean_cv_sse.iloc[1] < 0.8 * search.cells.mean_cv_sse.iloc[0]


def test_search_of_blocks_is_identical_on_a_cluster_and_from_checkpoints(load_tables, tables, model, tmp_path):
    distributed, dataset = pytest.importorskip("distributed"), load_tables(tables)
    with distributed.LocalCluster(
        n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    ) as cluster:
        remote = fit_model(dataset, scheduler=cluster.scheduler_address, checkpoints=tmp_path)
    resumed = fit_model(dataset, checkpoints=tmp_path)
    assert (remote.search.fits_reused, resumed.search.fits_computed) == (0, 0)
    for other in (remote, resumed):
        pd.testing.assert_frame_equal(other.search.cells, model.search.cells)
        np.testing.assert_array_equal(other.members, model.members)


def test_plan_search_holds_only_observed_cells(load_tables, tables):
    dataset = load_tables(tables)
    context = plan_search(dataset, CPSettings()).fit_context
    assert context.shape == (220, 24, 8)
    assert context.cell_count == 150 * 19 * 4 + 30 * 24 * 3 + 40 * 20
    assert dataset.overlap["count"].tolist() == [15, 5, 4]


def test_load_blocks_merges_covariates_and_spellings(load_tables, tables):
    first = tables["b"].assign(arm=lambda table: np.where(table.subject < "S2", "x", "y"))
    dataset = load_tables({"b": first, "c": tables["c"].assign(subject=tables["c"].subject.str.lower())})
    assert len(dataset.samples) == 24
    assert dataset.blocks["c"].libraries.arm["S10"] == "x"


def test_load_blocks_rejects_conflicts_and_unshared_subjects(load_tables, tables):
    with pytest.raises(rankpick.InputError, match="'arm' of S0 is 'x' in b but 'y' in c"):
        load_tables({"b": tables["b"].assign(arm="x"), "c": tables["c"].assign(arm="y")})
    with pytest.raises(rankpick.InputError, match=r"blocks\.c shares 0 subjects"):
        load_tables({"b": tables["b"], "c": tables["c"].assign(subject="P" + tables["c"].subject)})


def test_search_rejects_blocks_that_are_all_matrices(load_tables, tables):
    with pytest.raises(rankpick.InputError, match="every block is a matrix"):
        rankpick.search(load_tables({"c": tables["c"], "d": make_table(30, [0])}), **SETTINGS)


def test_load_blocks_unifies_spellings_of_categories(load_tables):
    table = make_table(4, [0], [0, 1]).assign(arm=list("AABB") * 12, donor=np.arange(48) // 4)
    respelled = table.assign(arm=table.arm.str.lower(), donor=table.donor.map("{:02}".format))
    dataset = load_tables({"a": table[8:], "b": respelled}, group="arm", independent_unit="donor")
    assert dataset.groups.count("A") == dataset.groups.count("B") == 12
    assert set(dataset.units) == set(dataset.blocks["b"].units) == set(map(str, [*range(2, 12), "00", "01"]))
    dataset = load_tables({"a": table[6:], "b": respelled}, independent_unit="donor")
    assert dataset.units.count("1") == 2


def test_load_blocks_matches_respelled_replicates(load_tables):
    table = pd.concat([make_table(4, [0], [0, 1]).assign(rep=rep) for rep in "12"])
    dataset = load_tables({"a": table, "b": table.assign(rep="0" + table.rep)}, replicate="rep")
    assert dataset.subjects.labels[1] == dataset.blocks["a"].labels[1] == dataset.blocks["b"].labels[1]


def test_load_blocks_finds_conflict_at_respelled_times(load_tables):
    first = make_table(4, [0], ["D0", "D1"]).assign(lane=["x", "y"] * 24)
    with pytest.raises(rankpick.InputError, match="'lane' of S0 / D0 is 'x' in a but 'y' in b"):
        load_tables({"a": first, "b": first.assign(day=first.day.str.lower(), lane=["y", "x"] * 24)})
