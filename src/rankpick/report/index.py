"""The summary of a run, in one form for every model, and the index that lists and compares the summaries."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import ceil, floor, log10
from pathlib import Path
from typing import Any, Literal

import jinja2

from rankpick.report.files import format_csv
from rankpick.utils.findings import Finding
from rankpick.utils.text import format_count, format_list, format_number

Level = Literal["good", "caution", "unusable"]
LEVEL_LABELS: dict[Level, str] = {"good": "Ready to use", "caution": "Use with care", "unusable": "Do not use"}
# The first bytes of every index.html and summary.csv that rankpick has written.
_GENERATED_PREFIXES = (
    b'<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8"><title>rankpick reports</title>',
    b"name,status,sweep,",
)
_QUANTITY_LABELS = {"rank": "Rank", "lambda": "Penalty λ", "components": "Components"}


@dataclass(frozen=True)
class Verdict:
    """Whether to use a model, in plain text that names no parameter key.

    Parameters
    ----------
    level : {"good", "caution", "unusable"}
    headline : str
        Which model to use, or that there is none.
    reason : str
        Why, in one or two sentences.

    Examples
    --------
    >>> Verdict("good", "Use rank 4 with λ = 0.8", "All four components reproduce.").label
    'Ready to use'
    """

    level: Level
    headline: str
    reason: str

    @property
    def label(self) -> str:
        """The level as text, so that readers do not depend on its colour."""
        return LEVEL_LABELS[self.level]


@dataclass(frozen=True)
class Summary:
    """The result of a run as plain text and numbers. It is stored as JSON under these field names.

    Parameters
    ----------
    verdict : Verdict
    shape : str
        The size of the data, such as "900 genes × 12 subjects × 5 days".
    choice : str
        The selected model, such as "Rank 4, λ = 0.8".
    chosen : dict of str to float
        The values that a sweep compares, such as {"rank": 4, "lambda": 0.8}. Hidden if the verdict is "unusable".
    findings : list of Finding
    curve : list of (float, float)
        The candidate and mean error of each point of the selection curve.
    marked : float or None
        The selected candidate of `curve`.
    reproducible : str
        The number of reproducible components, such as "3 of 4".
    accuracy : str
        Prediction accuracy, such as "Q² 0.97, RMSEP 0.24 octane".
    axes : (str, str)
        The x and y labels of `curve`.
    """

    verdict: Verdict
    shape: str
    choice: str
    chosen: dict[str, float]
    findings: list[Finding]
    curve: list[tuple[float, float]]
    marked: float | None
    reproducible: str = ""
    accuracy: str = ""
    axes: tuple[str, str] = ("Components", "Held-out error")


@dataclass(frozen=True)
class IndexEntry:
    """A run's last published results, if any, and the error message if its latest attempt failed.

    `summary` is a stored Summary. `is_published` is true if only rendering failed, so the results are current.
    `shared_components` has, for each distinct result of the run's sweep, the run's matching component numbers or "".
    """

    name: str
    summary: dict[str, Any] = field(default_factory=dict)
    reports: list[str] = field(default_factory=list)
    sweep: str = ""
    swept: dict[str, str] = field(default_factory=dict)
    failure: str = ""
    is_published: bool = False
    shared_components: list[str] = field(default_factory=list)

    @property
    def failed(self) -> bool:
        return bool(self.failure) and not self.is_published

    @property
    def verdict(self) -> Verdict | None:
        if not self.summary:
            return None
        if stored := self.summary.get("verdict"):
            return Verdict(stored["level"], stored["headline"], stored["reason"])
        # 0.1.0 stored no verdict.
        choice, reason = self.summary["choice"], "From rankpick 0.1.0, which checked less. Run it again to update it."
        if self.summary["marked"] is None:
            return Verdict("unusable", choice, reason)
        return Verdict("caution" if self.summary["findings"] else "good", choice, reason)

    @property
    def chosen(self) -> dict[str, float]:
        """The selected values; empty if the verdict is "unusable"."""
        return self.summary["chosen"] if self.verdict and self.verdict.level != "unusable" else {}


@dataclass(frozen=True)
class _Axis:
    """A linear axis that starts and ends on a tick."""

    ticks: list[float]

    @classmethod
    def from_values(cls, values: Sequence[float], is_integer: bool = False) -> _Axis:
        low, high = min(values), max(values)
        min_step = (high - low or abs(high) or 1) / 4
        step = next(step for factor in (1, 2, 5, 10) if (step := factor * 10 ** floor(log10(min_step))) >= min_step)
        step = max(step, 1) if is_integer else step
        first = floor(low / step)
        return cls([index * step for index in range(first, max(ceil(high / step), first + 1) + 1)])

    def normalize(self, value: float) -> float:
        """Return the position of `value` on the axis, from 0 to 1."""
        return round((value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]), 4)


def _make_curve(summary: dict[str, Any]) -> dict[str, Any] | None:
    points = [point for point in summary.get("curve", []) if point[1] is not None]
    if not points:
        return None
    candidates, errors = zip(*points, strict=True)
    # The error of an overfitted model can be large enough to flatten the rest of the curve.
    visible_errors = [error for error in errors if error <= 3 * errors[0]] or errors
    x_axis = _Axis.from_values(candidates, is_integer=True)
    return {"points": points, "x": x_axis, "y": _Axis.from_values(visible_errors)}


def _describe_agreement(entries: Sequence[IndexEntry]) -> str:
    finished = [entry for entry in entries if entry.summary and not entry.failed]
    ranks = [entry.summary["marked"] for entry in finished if entry.chosen]
    distinct = [f"{rank:g}" for rank in sorted(set(ranks))]
    sentences = []
    if len(distinct) > 1:
        sentences.append(f"The runs disagree on the number of components: {format_list(distinct, 20)}.")
    elif len(ranks) == len(entries) > 1:
        sentences.append(f"The {len(ranks):,} runs choose the same number of components: {distinct[0]}.")
    elif ranks:
        sentences.append(
            f"The number of components is {distinct[0]} in {len(ranks):,} of {format_count(len(entries), 'run')}."
        )
    if unusable_count := len(finished) - len(ranks):
        sentences.append(f"{format_count(unusable_count, 'run')} found no model to use.")
    if failed_count := len(entries) - len(finished):
        sentences.append(f"{format_count(failed_count, 'run')} failed.")
    return " ".join(sentences)


def _summarize_sweep(name: str, entries: Sequence[IndexEntry]) -> dict[str, Any]:
    values_by_quantity: dict[str, list[float]] = {}
    for entry in entries:
        for quantity, value in entry.chosen.items():
            values_by_quantity.setdefault(quantity, [0]).append(value)
    axes = {key: _Axis.from_values(values, is_integer=key != "lambda") for key, values in values_by_quantity.items()}
    compared = [entry for entry in entries if entry.shared_components and not entry.failed]
    results = zip(*(entry.shared_components for entry in compared), strict=True)
    return {
        "name": name,
        "entries": entries,
        "agreement": _describe_agreement(entries),
        "scales": axes,
        "compared": compared if len(compared) > 1 else [],
        "run_counts": [sum(map(bool, cells)) for cells in results],
    }


def render_index(entries: Sequence[IndexEntry]) -> str:
    """Render index.html, which loads no other resource."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("rankpick.report", ""), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"brief": format_number, "counted": format_count, "curve": _make_curve}
    sweeps = dict.fromkeys(entry.sweep for entry in entries if entry.sweep)
    return environment.get_template("index.html.jinja").render(
        runs=[entry for entry in entries if not entry.sweep],
        sweeps=[_summarize_sweep(sweep, [entry for entry in entries if entry.sweep == sweep]) for sweep in sweeps],
        quantities=_QUANTITY_LABELS,
    )


def format_summary_csv(entries: Sequence[IndexEntry]) -> str:
    """Format summary.csv, with a row for each entry."""
    rows = [
        {
            "name": entry.name,
            "status": "failed" if entry.failed else "done",
            "sweep": entry.sweep,
            **entry.swept,
            # Empty for an unusable model, so that the columns do not depend on the verdict.
            **{f"optimal_{key}": entry.chosen.get(key, "") for key in entry.summary.get("chosen", {})},
            "verdict": entry.verdict.level if entry.verdict else "",
            **{key: entry.summary.get(key, "") for key in ("shape", "choice", "reproducible", "accuracy")},
            "findings": " ".join(finding["code"] for finding in entry.summary.get("findings", [])),
            "error": entry.failure,
        }
        for entry in entries
    ]
    columns = list(dict.fromkeys(key for row in rows for key in row))
    return format_csv([columns, *([row.get(column, "") for column in columns] for row in rows)])


def is_generated(path: Path) -> bool:
    """Return whether this index.html or summary.csv was written by rankpick, or is empty."""
    with path.open("rb") as file:
        prefix = file.read(200)
    return prefix.startswith(_GENERATED_PREFIXES) or not prefix.strip()
