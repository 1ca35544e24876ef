"""The verdict, the files, the figures and the tables all describe the same model."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from cp_report_helpers import (
    fit_model,
    fit_noise_model,
    fit_planted_model,
    fit_trial,
    render_methods,
    summarize_model,
)

import rankpick
from rankpick import plotting, report
from rankpick.config.params import read_params, validate_params
from rankpick.diagnostics.model_findings import collect_findings
from rankpick.utils.findings import Finding
from rankpick.utils.text import format_number


def write_and_read(model, directory):
    rankpick.write_results(directory, model, model.findings)
    return json.loads((directory / "optimal_parameters.json").read_text()), pd.read_csv(
        directory / "model/components.csv"
    )


def get_vertical_lines(ax):
    return {line.get_label(): line.get_xdata()[0] for line in ax.lines if len(set(line.get_xdata())) == 1}


@pytest.mark.parametrize("picked", [{}, {"rank": 3}, {"lam": 0.5}, {"rank": 3, "lam": 0.5}], ids=str)
def test_report_parts_agree_on_picked_model(tmp_path, picked):
    model = rankpick.refit(fit_planted_model().search, **picked)
    rank, summary, text = picked.get("rank", 2), summarize_model(model), render_methods(model)
    choice, components = write_and_read(model, tmp_path)
    assert model.lam == picked.get("lam", model.lam)
    assert summary.choice == f"Rank {rank}, λ = {format_number(model.lam)}"
    assert summary.verdict.headline.startswith(f"{summary.choice}:")
    assert (summary.chosen, summary.marked) == ({"rank": rank, "lambda": model.lam}, rank)
    assert f"The model of rank {rank} with λ = {format_number(model.lam)} was fitted" in text
    assert (choice["final_model"]["rank"], choice["final_model"]["lambda"]) == (rank, model.lam)
    assert (choice["optimal_rank"], choice["optimal_lambda"]) == (2, fit_planted_model().lam)
    assert len(components) == len(report.make_component_table(model)) == rank

    by_rank, by_lambda = map(get_vertical_lines, plotting.plot_selection_overview(model).axes)
    assert by_rank["Hand-picked" if "rank" in picked else "Chosen"] == rank
    assert by_lambda["Hand-picked" if "lam" in picked else "Chosen"] == model.lam
    assert ("hand-picked" if "rank" in picked else "chosen") in report.make_rank_table(model).set_index("Rank").Note[
        rank
    ]
    assert ("rank was hand-picked" in summary.verdict.reason) == ("hand-picked rank" in text) == ("rank" in picked)
    assert ("λ was hand-picked" in summary.verdict.reason) == ("hand-picked λ" in text) == ("lam" in picked)


def test_report_parts_reject_noise(tmp_path):
    model = fit_noise_model()
    summary, (choice, components) = summarize_model(model), write_and_read(model, tmp_path)
    assert (summary.verdict.level, summary.chosen, summary.marked) == ("unusable", {}, None)
    assert summary.verdict.headline.startswith("No structure")
    assert (choice["recommended"], choice["findings"][0]["code"]) == (False, "no_structure")
    assert not components.robust.any()
    assert not any("Chosen" in get_vertical_lines(ax) for ax in plotting.plot_selection_overview(model).axes)
    assert "chosen" not in " ".join([*report.make_rank_table(model).Note, *report.make_lambda_table(model).Note])


def test_verdict_is_caution_for_findings_and_ties():
    model = fit_planted_model()
    assert rankpick.cp_summary(model, []).verdict.level == "good"
    assert rankpick.cp_summary(model, [Finding("odd_libraries", "", severity="caution")]).verdict.level == "caution"
    tied = replace(model, selection=replace(model.selection, support={2: 0.6, 3: 0.4}))
    tied = replace(tied, findings=collect_findings(tied))
    assert summarize_model(tied).verdict.level == "caution"
    assert "Ranks 2 and 3 are tied" in summarize_model(tied).verdict.reason
    assert "tied with 3" in render_methods(tied)


def test_alternative_rules_agree_in_table_figure_and_json(tmp_path):
    model = fit_planted_model()
    expected = {rule: rankpick.select(model.search, rule).rank for rule in ("1se", "min", "joint")}
    listed = {
        row["rank_rule"]: row["rank"]
        for row in write_and_read(model, tmp_path)[0]["alternatives"]
        if row["se"] == "best"
    }
    shown = report.make_rule_table(model).set_index("Rule").Rank.str.split().str[0].astype(int)
    drawn = {
        label.split(":")[0]: x for label, x in get_vertical_lines(plotting.plot_error_rules(model).axes[0]).items()
    }
    for rule, label in {"1se": "One standard error", "min": "Lowest error", "joint": "Joint"}.items():
        assert listed[rule] == shown[label] == drawn[label] == expected[rule]


def test_error_rules_legend_matches_rule_table():
    model = fit_model(keys={"ranks": [1, 2]})  # the error is still falling at 2
    shown = report.make_rule_table(model).set_index("Rule").Rank
    legend = [text.get_text() for text in plotting.plot_error_rules(model).axes[0].get_legend().get_texts()]
    assert shown["Lowest error"] == "2 or more"
    assert legend[0] == "No penalty"
    assert legend[2:] == [f"{rule}: rank {shown[rule]}" for rule in ("Lowest error", "One standard error", "Joint")]


def test_summary_gives_variation_explained_by_results():
    assert "trusted" not in summarize_model(fit_planted_model()).accuracy
    model = rankpick.refit(fit_planted_model().search, rank=3, lam=0)
    assert summarize_model(model).accuracy.endswith(f"({model.explained[:2].sum():.0%} in trusted components)")


def test_result_files_agree_on_members_and_signs(tmp_path):
    model, context = fit_trial()
    members = rankpick.member_table(model, context)
    rankpick.write_results(tmp_path, model, [], members=members)
    listed, membership, factors = (
        pd.read_csv(tmp_path / "model" / f"{name}.csv") for name in ("members", "membership", "gene_factors")
    )
    kept = membership[membership.member].merge(listed, "outer", on=["feature", "component"])
    np.testing.assert_array_equal(kept.loading_x, kept.loading_y)
    np.testing.assert_array_equal(kept.loading_x > 0, kept.direction == "up")
    stored = rankpick.read_model(tmp_path / "model" / "model.nc")[1][0]
    np.testing.assert_allclose(factors.iloc[:, 1:], stored)
    np.testing.assert_allclose(membership.loading, stored.to_numpy().T.ravel())
    first = listed[listed.component == 1]
    table = report.make_top_member_table(members[members.component == 1], count=3)
    up, down = (first[first.direction == direction] for direction in ("up", "down"))
    assert table[f"Up ({len(up)})"].tolist() == up.name[:3].tolist()
    assert table[f"Down ({len(down)})"].tolist() == down.name[:3].tolist()
    assert report.make_component_table(model).Members[0] == len(first)


@pytest.mark.parametrize("fit", [fit_planted_model, fit_noise_model])
def test_verdict_states_missed_effect(fit):
    finding = Finding("missed_effect", "The results miss arm.", severity="caution")
    verdict = rankpick.cp_summary(fit(), [finding]).verdict
    assert finding.message in verdict.reason
    assert verdict.level != "good"


def test_report_parts_name_evidence_of_each_result():
    model = fit_planted_model()
    model = replace(model, evidence=np.array(["replication", "design"]), reproducibility=np.array([0.9, 0.4]))
    assert report.make_component_table(model).Status.tolist() == ["result (replication)", "result (design)"]
    assert "reproduce" not in summarize_model(model).verdict.headline
    assert "Component 1 replicated (reproducibility 0.90). The design confirmed component 2." in render_methods(model)


def test_association_table_gives_direction_only_for_reported_tests():
    associations = rankpick.associate(*fit_trial())
    table = report.make_association_table(associations, max_rows=len(associations))
    assert (table.Score != "").tolist() == associations.reported.tolist()
    short = report.make_association_table(associations, max_rows=1)
    assert set(associations.index[associations.q < 0.05]) <= set(short.index) < set(table.index)
    assert set(short.Component) == {1, 2, 3}


def test_describe_cp_run_lists_design_effects(root, monkeypatch):
    monkeypatch.chdir(root)
    values = read_params(root / "params" / "trial_sim.yml") | {"ranks": [1], "lambdas": [0], "jobs": 1}
    text = report.describe_cp_run(validate_params(values, "test"))
    (row,) = (line.split() for line in text.splitlines() if line.strip().startswith("arm × day"))
    assert float(row[-1]) < 0.05
    assert "Captured" not in text
