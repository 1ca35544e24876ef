"""The rank and λ rules, on worked tables and on searches."""

import json

import numpy as np
import pandas as pd
import pytest
from search_helpers import make_replicated_dataset, make_tensor, run_search

import rankpick
from rankpick import InputError, refit, select
from rankpick.cli.main import main
from rankpick.model_selection.grid_search import RANK_RULES
from rankpick.model_selection.rules import RankChoice, RankRule
from rankpick.report.files import write_csv


def make_cells(rank, lam=0.0, sse=1.0, sse_se=0.1, fms=0.9, fms_se=0.1, **other_columns):
    columns = {"mean_cv_sse": sse, "se_cv_sse": sse_se, "mean_cv_fms": fms, "se_cv_fms": fms_se}
    return pd.DataFrame({"rank": rank, "lambda": lam, **columns, **other_columns})


@pytest.mark.parametrize(
    ("ranks", "means", "errors", "rank", "threshold"),
    [
        (range(5, 31, 5), [1.5, 1.2, 1.1, 1.05, 1.03, 1.01], [0.1, 0.08, 0.07, 0.09, 0.12, 0.15], 15, 1.16),
        ([10, 15, 20], [1.5, 1.1, 1.25], [0.05, 0.04, 0.06], 15, 1.14),
        (range(5, 31, 5), [1.5, 1.3, 1.15, 1.1, 1.08, 1.06], [0.1, 0.08, 0.07, 0.09, 0.11, 0.14], 15, 1.2),
        (range(10, 26, 5), [1.2, 1.1, 1.08, 1.05], [0.05, 0.06, 0.12, 0.18], 10, 1.23),
    ],
)
def test_one_se_rule_matches_worked_ranks_in_any_row_order(ranks, means, errors, rank, threshold):
    selection = select(make_cells(ranks, sse=means, sse_se=errors).sample(frac=1, random_state=0))
    assert (selection.rank, selection.by_rank.rule.threshold) == (rank, pytest.approx(threshold))


def test_lambda_rule_matches_worked_example():
    selection = select(
        make_cells(
            3,
            [0, 0.01, 0.05, 0.1, 0.5],
            fms=[0.85, 0.84, 0.82, 0.78, 0.65],
            fms_se=[0.05, 0.04, 0.04, 0.06, 0.08],
        )
    )
    assert (selection.lam, selection.by_lambda.rule.threshold) == (0.05, pytest.approx(0.8))


def test_lambda_rule_is_inclusive_skips_gaps_and_excludes_empty_fits():
    cells = make_cells(3, [0, 1, 2, 3], fms=[0.85, 0.5, 0.8, 0.84], fms_se=0.05, n_empty=[0, 0, 0, 1])
    assert select(cells).lam == 2


def test_joint_rule_uses_best_unrefined_lambda():
    cells = make_cells([1, 1, 1, 2, 2], [0, 1, 1.5, 0, 1], [0.9, 0.89, 0.1, 0.95, 0.7], 0.01, refined=[0, 0, 1, 0, 0])
    assert (select(cells).rank, select(cells, "joint").rank) == (1, 2)


def test_paired_se_is_that_of_differences_from_best():
    grid = run_search(make_replicated_dataset(), cv="groups")
    curve = select(grid, se="paired").by_rank
    scores = grid.scores.query("metric == 'sse' and `lambda` == 0").value.to_numpy().reshape(3, 3)
    expected = (scores - scores[scores.mean(axis=1).argmin()]).std(axis=1, ddof=1) / np.sqrt(3)
    np.testing.assert_allclose(curve.cells.error, expected)
    assert curve.rule.choice == 1 + np.argmax(scores.mean(axis=1) <= scores.mean(axis=1).min() + expected)


def run_select_command(capsys, *arguments):
    assert main(["select", *map(str, arguments)]) == 0
    output = json.loads(capsys.readouterr().out)
    return output["optimal_rank"], output["optimal_lambda"]


def test_select_command_reproduces_published_coral_choice(shared_data, capsys):
    path = shared_data / "selection" / "coral_bootstrap_scores.csv"
    assert run_select_command(capsys, path) == (35, 2.0)
    assert run_select_command(capsys, path, "--rank-rule", "min") == (40, 2.0)


@pytest.mark.parametrize("rule", ["stable", "1se", "min", "joint"])
def test_select_command_reproduces_search_selection(rule, tmp_path, capsys):
    grid = run_search(lambdas="auto", search="grid")
    write_csv(grid.cells, tmp_path / "grid.csv")
    assert run_select_command(capsys, tmp_path / "grid.csv", "--rank-rule", rule) == (
        select(grid, rule).rank,
        select(grid, rule).lam,
    )


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (make_cells([1, 2]).drop(columns="se_cv_sse"), "no column 'se_cv_sse'"),
        (make_cells([1, 1]), "line 3: this rank and λ have a row already"),
        (make_cells([1, 2], 0.5), "rows with λ = 0"),
        (make_cells([1, 2.5]), "line 3: the rank is not an integer"),
    ],
)
def test_select_rejects_invalid_table(cells, message, tmp_path, capsys):
    cells.to_csv(tmp_path / "grid.csv", index=False)
    assert main(["select", str(tmp_path / "grid.csv")]) == 2
    output = capsys.readouterr()
    assert message in output.err
    assert not output.out
    with pytest.raises(InputError, match=message.replace("line 3", "row 2")):
        select(cells)


def test_select_accepts_alternative_column_names():
    cells = make_cells([1, 2, 3], sse=[2, 1.05, 1]).rename(columns={"mean_cv_sse": "Mean_SSE", "se_cv_sse": "std_sse"})
    assert select(cells.assign(n_sse_scores=1)).rank == 2
    assert select(cells.assign(n_sse_scores=100)).rank == 3


@pytest.mark.parametrize(("errors", "lam"), [([0.02, 0.021, 0.2], 1), ([0.9, 0.92, 0.93], 1), ([0.5, 0.5, 0.6], 2)])
def test_lambda_rule_excludes_penalty_above_error_limit(errors, lam):
    assert select(make_cells(3, [0, 1, 2], sse=errors, fms=[0.5, 0.6, 0.99], fms_se=0.01, baseline_sse=1.0)).lam == lam


@pytest.mark.parametrize("rule", ["min", "joint"])
def test_select_fits_what_another_rule_lacks(rule):
    values = make_tensor(shape=(60, 12, 4), rank=3)
    sequential = run_search(values, lambdas="auto", rank_rule="stable")
    before = sequential.cells.copy()
    selection, expected = select(sequential, rule), select(run_search(values, lambdas="auto", rank_rule=rule))
    assert selection.as_json() == expected.as_json()
    assert selection.lam > 0
    pd.testing.assert_frame_equal(sequential.cells, before)
    model = refit(sequential, selection)
    assert (model.rank, model.lam, model.picked) == (selection.rank, selection.lam, set())


def test_joint_rule_rejects_sequential_table():
    with pytest.raises(InputError, match="penalties at only some ranks"):
        select(run_search(search="sequential").cells, "joint")


def select_highest_rank(results):
    curve = RANK_RULES["1se"].select(results).curve
    return RankChoice(int(curve.cells["rank"].max()), curve, "It is the highest rank tried.")


def propose_rank_four(plan, results, choice):
    yield plan.make_rank_keys([4])


def test_added_rule_needs_only_its_registry_entry(monkeypatch):
    rule = RankRule("Highest", "Highest rank tried", "the highest rank", select_highest_rank, propose_rank_four)
    monkeypatch.setitem(RANK_RULES, "highest", rule)
    model = refit(run_search(rank_rule="highest"))
    assert (model.rank, model.search.ranks) == (4, [1, 2, 3, 4])
    table = rankpick.report.make_rule_table(model)
    assert table[table.Used == "yes"].Rule.tolist() == ["Highest"]


def test_unknown_rule_error_lists_rules():
    with pytest.raises(InputError, match="rank_rule: should be one of 'stable', '1se', 'min', 'joint', not 'best'"):
        run_search(rank_rule="best")
