"""Contexts and interpretation tables of a model with several data types."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import rankpick
from rankpick.interpretation import design_effects
from rankpick.interpretation.associations import get_tested_scores
from rankpick.loading import load_blocks

SUBJECTS = np.array([f"S{n:02}" for n in range(20)])
IS_TREATED = np.arange(20) % 2 == 1
METADATA = pd.DataFrame({"subject": SUBJECTS, "arm": np.where(IS_TREATED, "treated", "control")})


def make_table(feature_mode, values, subjects, days=None):
    levels = {feature_mode: [f"{feature_mode[0]}{n}" for n in range(len(values))], "subject": subjects}
    levels |= {} if days is None else {"day": days}
    index = pd.MultiIndex.from_product(levels.values(), names=list(levels))
    data = {
        "path": pd.DataFrame({"value": values.ravel()}, index).reset_index(),
        "modes": list(levels),
        "value": "value",
    }
    return {"data": data, "preprocess": {"center": True}}


@pytest.fixture(scope="module")
def study():
    """Genes lack the last four subjects. Lipids have no time mode and lack the first two."""
    rng = np.random.default_rng(0)
    response = IS_TREATED + rng.normal(0, 0.1, 20)
    genes = np.einsum("g,s,t->gst", np.arange(80) < 20, response, [0, 2, 4]) + rng.normal(0, 0.5, (80, 20, 3))
    lipids = np.outer(np.arange(50) < 12, 3 * response) + rng.normal(0, 0.5, (50, 20))
    dataset = load_blocks(
        {
            "genes": make_table("gene", genes[:, :16], SUBJECTS[:16], [0, 3, 7]),
            "lipids": make_table("lipid", lipids[:, 2:], SUBJECTS[2:]),
        }
    )
    context = rankpick.load_context(dataset, metadata=METADATA)
    grid = rankpick.search(dataset, context=context, ranks=[1], lambdas=[0], bootstraps=3, jobs=1, progress=False)
    return rankpick.refit(grid), context


def test_associate_tests_shared_loadings_once_over_all_subjects(study):
    model, context = study
    table = rankpick.associate(model, context)
    level = table.query("term == 'level'").squeeze()
    assert (level.n, level.higher, level.reported) == (20, "treated", True)
    assert table.query("term == 'interaction'").n.tolist() == [16]
    loadings = rankpick.sample_table(model, context).groupby("arm").component_1.agg(list)
    assert stats.mannwhitneyu(loadings["treated"], loadings["control"]).statistic in (0, 100)
    assert len(get_tested_scores(rankpick.library_scores(model, context), context, level)) == 16


def test_tables_have_rows_for_each_block(study):
    members = rankpick.member_table(*study)
    assert members.groupby("block").effect_size.median().to_dict() == pytest.approx({"genes": 4, "lipids": 3}, rel=0.1)
    assert rankpick.time_courses(*study, by="arm").groupby("block").size().to_dict() == {"genes": 6, "lipids": 2}
    effects = design_effects(*study).query("q < 0.05 and kind != 'sample'")
    assert effects.groupby("block").term.agg(list).to_dict() == {
        "genes": ["day", "arm", "arm × day"],
        "lipids": ["arm"],
    }
    assert effects.captured_share.min() > 0.8


def test_summary_names_the_blocks_of_a_result(study):
    row = rankpick.summarise(*study, rankpick.associate(*study), rankpick.enrich(*study)).loc[1]
    assert row.blocks == "genes; lipids"
    assert row.sentence.startswith("rises from day 0 to day 7 in treated subjects")
    assert "; genes: " in row.sentence
    assert "; lipids: " in row.sentence
