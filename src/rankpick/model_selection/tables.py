"""Score tables: built from a search's records, or read and validated from another source."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from itertools import groupby
from math import isnan, nan, sqrt
from operator import attrgetter
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np
import pandas as pd

from rankpick.decomposition.factors import MIN_ROBUST_CONGRUENCE
from rankpick.exceptions import InputError
from rankpick.io.formats import read_table
from rankpick.model_selection.evidence import DesignEvidence
from rankpick.model_selection.fitting import Record
from rankpick.model_selection.plan import CandidateKey, SearchPlan
from rankpick.model_selection.rules import Comparisons, CVResults
from rankpick.model_selection.stable_rule import StabilityStats, summarize_comparisons

type Records = Mapping[CandidateKey, Record]

_INDEX = ["rank", "lambda"]
_SCORE_COLUMNS = ["metric", "split", "value", "raw_sse", "baseline", "matches"]
_FIT_COLUMNS = [
    "split",
    "objective",
    "iterations",
    "converged",
    "alive",
    "features_per_component",
    "starts_agreeing",
    "error",
]
_REQUIRED_COLUMNS = ("rank", "lambda", "mean_cv_sse", "mean_cv_fms", "se_cv_sse", "se_cv_fms")
_OPTIONAL_COLUMNS = ("std_cv_sse", "std_cv_fms", "n_sse_scores", "n_fms_scores", "n_empty", "baseline_sse", "n_samples")
_NUMBER_COLUMNS = (*_REQUIRED_COLUMNS, *_OPTIONAL_COLUMNS, *StabilityStats._fields)
_TEXT_COLUMNS = ("refined", "cv")


def get_complete_cv_keys(records: Records, plan: SearchPlan, repeat_count: int) -> list[CandidateKey]:
    """Return the keys of the first `repeat_count` repeats, for each rank and λ that has all of them."""
    keys = [key for key in records if key.cv == plan.cv and not key.candidate.is_relative and key.repeat < repeat_count]
    counts = Counter(key.candidate for key in keys)
    complete = [key for key in keys if counts[key.candidate] == repeat_count]
    return sorted(complete, key=lambda key: (key.candidate, key.repeat))


def _make_long_table(records: Records, part: str, columns: list[str]) -> pd.DataFrame:
    rows = [
        (key.candidate.rank, key.candidate.lam, key.repeat + 1, *(row.get(column, nan) for column in columns))
        for key, record in records.items()
        for row in record[part]
    ]
    return pd.DataFrame(rows, columns=[*_INDEX, "repeat", *columns])


def _count_robust_matches(matches: list[float] | float) -> float:
    return sum(match > MIN_ROBUST_CONGRUENCE for match in matches) if isinstance(matches, list) else nan


def _list_values(rows: list[dict[str, Any]], key: str) -> list[float]:
    return [row[key] for row in rows if not isnan(row.get(key, nan))]


def _compute_mean(rows: list[dict[str, Any]], key: str) -> float:
    return fmean(_list_values(rows, key) or [nan])


def _summarize_candidate(records: list[Record]) -> dict[str, float]:
    """Return one row of `cells`. A search builds that table after every step, for which pandas is too slow."""
    fits = [fit for record in records for fit in record["fits"]]
    scores = [score for record in records for score in record["scores"]]
    row = {}
    for metric in ("sse", "fms"):
        values = _list_values([score for score in scores if score["metric"] == metric], "value")
        sd = float(np.std(values, ddof=1)) if len(values) > 1 else nan
        row[f"mean_cv_{metric}"], row[f"std_cv_{metric}"] = fmean(values or [nan]), sd
        row[f"se_cv_{metric}"], row[f"n_{metric}_scores"] = sd / sqrt(len(values) or 1), len(values)
    matched = [_count_robust_matches(score["matches"]) for score in scores if "matches" in score]
    return row | {
        "n_successful_folds": sum(not fit["error"] for fit in fits),
        "n_converged": sum(fit["converged"] for fit in fits),
        "n_failed": sum(bool(fit["error"]) for fit in fits),
        "n_empty": _list_values(fits, "alive").count(0),
        "mean_alive": _compute_mean(fits, "alive"),
        "features_per_component": _compute_mean(fits, "features_per_component"),
        "n_reproducible": float(median(matched or [nan])),
        "baseline_sse": _compute_mean(scores, "baseline"),
        "structure_z": _compute_mean(records, "structure_z"),
    }


def _collect_comparisons(
    records: Records, plan: SearchPlan, evidence: Mapping[int, DesignEvidence]
) -> dict[int, Comparisons]:
    gains: dict[int, list[float]] = defaultdict(list)
    matches: dict[int, dict[int, list[list[float]]]] = defaultdict(lambda: defaultdict(list))  # by rank and fitted rank
    for key in sorted(filter(plan.is_stability_key, records)):
        scores = records[key]["scores"]
        errors = np.array([(score["value"], score["baseline"]) for score in scores if score["metric"] == "sse"])
        error, baseline = np.nansum(errors, axis=0)
        gain = 1 - error / baseline if baseline > 0 else 0.0
        gains[key.candidate.rank] += [gain for score in scores if "matches" in score]
        for rank, rows in records[key]["reference_matches"].items():
            matches[int(rank)][key.candidate.rank] += rows
    return {
        rank: Comparisons(
            [np.array(rows) for rows in matches[rank].values() if rows], np.array(values), *evidence[rank]
        )
        for rank, values in gains.items()
        if matches[rank][rank] and rank in evidence
    }


def tabulate_records(
    records: Records, plan: SearchPlan, repeat_count: int, se: str, evidence: Mapping[int, DesignEvidence]
) -> CVResults:
    """Summarize the first `repeat_count` repeats. A λ outside `plan.lambdas` is marked `refined`."""
    cv_records = {key: records[key] for key in get_complete_cv_keys(records, plan, repeat_count)}
    fits = _make_long_table(cv_records, "fits", _FIT_COLUMNS)
    scores = _make_long_table(cv_records, "scores", _SCORE_COLUMNS)
    scores["matched"] = scores.pop("matches").map(_count_robust_matches)
    comparisons = _collect_comparisons(records, plan, evidence)
    stability = {rank: summarize_comparisons(each)[0]._asdict() for rank, each in comparisons.items()}
    rows = [
        {"rank": rank, "lambda": lam, **_summarize_candidate([records[key] for key in keys])}
        | {"refined": lam not in plan.lambdas, "cv": plan.cv, "n_samples": plan.splitter.unit_count}
        | stability.get(rank, {})
        for (rank, lam, _), keys in groupby(cv_records, attrgetter("candidate"))
    ]
    return CVResults(pd.DataFrame(rows), scores, fits, comparisons, se)


def _normalize_column_name(name: object) -> str:
    """Map a spelling such as `Mean_SSE` to `mean_cv_sse`."""
    spellings = {known.replace("_cv_", "_"): known for known in (*_NUMBER_COLUMNS, *_TEXT_COLUMNS)}
    return spellings.get(str(name).strip().lower().replace("_cv_", "_"), str(name))


def validate_cells(
    table: pd.DataFrame, locate_row: Callable[[int], str] = lambda row: f"row {row + 1}"
) -> pd.DataFrame:
    """Return a copy of a summary table with standard column names and types, or raise InputError."""
    cells = table.rename(columns=_normalize_column_name).reset_index(drop=True)
    if cells.columns.has_duplicates:
        raise InputError(f"two columns hold '{cells.columns[cells.columns.duplicated()][0]}'. Keep one.")
    errors = {}
    for name in cells.columns.intersection(_NUMBER_COLUMNS):
        numbers = pd.to_numeric(cells[name], errors="coerce").astype(float)
        errors[f"'{name}' is not a finite number"] = cells[name].notna() & ~np.isfinite(numbers)
        cells[name] = numbers
    for metric in ("sse", "fms"):
        if f"se_cv_{metric}" not in cells and {f"std_cv_{metric}", f"n_{metric}_scores"} <= set(cells):
            cells[f"se_cv_{metric}"] = cells[f"std_cv_{metric}"] / np.sqrt(cells[f"n_{metric}_scores"])
    for name in _REQUIRED_COLUMNS:
        if name not in cells:
            raise InputError(f"there is no column '{name}'. The rules need {', '.join(_REQUIRED_COLUMNS)}.")
    errors |= {
        "the rank is not an integer of 1 or more": ~((cells["rank"] >= 1) & (cells["rank"] % 1 == 0)),
        "λ is missing or negative": ~(cells["lambda"] >= 0),
        "a standard error is negative": (cells[["se_cv_sse", "se_cv_fms"]] < 0).any(axis=1),
        "this rank and λ have a row already. Give one row of means for each": cells.duplicated(_INDEX),
    }
    for message, is_invalid in errors.items():
        if is_invalid.any():
            raise InputError(f"{locate_row(int(is_invalid.argmax()))}: {message}.")
    cells["refined"] = cells.refined.astype(str).str.lower().isin(["true", "1"]) if "refined" in cells else False
    if "weakest_match" in cells and "mismatch" not in cells:  # format version 1
        cells = cells.assign(mismatch=(1 - cells.weakest_match) ** 2, design_share=0.0)
    return cells.astype({"rank": int})


def read_cells(path: str | Path) -> tuple[pd.DataFrame, Callable[[int], str]]:
    """Read the known columns of a summary table. Return them, and a function that gives a row's line in the file."""
    table = read_table(str(path), lambda name: name.lower() in _INDEX)
    columns = {}
    for name in table.names:
        if _normalize_column_name(name) in _NUMBER_COLUMNS:
            columns[name] = table.read_numbers([table.find_column(name)])[0]
        elif _normalize_column_name(name) in _TEXT_COLUMNS:
            columns[name] = np.array(table.read_labels(table.find_column(name)))
    return pd.DataFrame(columns), table.locate_row
