"""Evaluation of each candidate key once: from memory, from a checkpoint, or by a worker."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any

from tqdm import tqdm

from rankpick.model_selection.checkpoints import Checkpoints
from rankpick.model_selection.evidence import ComponentScores, DesignEvidence, collect_design_evidence
from rankpick.model_selection.fitting import Record, Reference, WarmStarts, fit_and_score, fit_reference
from rankpick.model_selection.parallel import DaskRunner, LocalRunner, Task, get_worker_count
from rankpick.model_selection.plan import CandidateKey, SearchPlan
from rankpick.model_selection.reproducibility import MAX_EXTRA_COMPONENTS

_TASKS_PER_WORKER = 4  # per call, for load balancing
_MAX_FITS_PER_TASK = 32  # bounds a task's memory, and the work that an interruption loses
_LOG_INTERVAL = 60  # seconds between progress updates when stderr is not interactive


def estimate_fit_work(rank: int) -> float:
    """Return the relative cost of a fit. Both the iteration count and the cost per iteration grow with `rank`."""
    return 4 + rank + rank**2 / 8


def _make_runner(plan: SearchPlan) -> LocalRunner | DaskRunner:
    context, settings = plan.fit_context, plan.settings
    if settings.scheduler:
        return DaskRunner(context, settings.scheduler)
    return LocalRunner(context, get_worker_count(8 * context.cell_count, settings.jobs))


def _is_interactive() -> bool:
    """Whether stderr is a terminal or a notebook. `rankpick run` tells its kernel through the environment."""
    return bool(os.environ.get("RANKPICK_STDERR_IS_TTY", sys.stderr.isatty() or "ipykernel" in sys.modules))


def _get_reference_ranks(rank: int) -> range:
    """Return the ranks whose components are looked for in the fits at `rank`."""
    return range(max(rank - MAX_EXTRA_COMPONENTS, 1), rank + 1)


class Evaluator:
    """Adds records to a copy of `records`. Call `close` to release the cluster connection and the progress bar."""

    def __init__(
        self,
        plan: SearchPlan,
        checkpoints: Checkpoints,
        records: Mapping[CandidateKey, Record],
        references: Mapping[int, Reference | None],
        progress: bool = False,
    ) -> None:
        self.plan, self.checkpoints, self.records = plan, checkpoints, dict(records)
        self.references = dict(references)  # by rank, the model of all the data, or None if its fit failed
        self._evidence: dict[int, DesignEvidence] = {}
        self.computed_keys: set[CandidateKey] = set()  # fitted here, and not read from a checkpoint
        self.stage, self.future_work = "", 0.0  # the progress bar's label, and its work after the current call
        self.runner = _make_runner(plan)
        self._splitters = {splitter.name: splitter for splitter in (plan.stability_splitter, plan.splitter)}
        self._split_counts = {name: splitter.split_count for name, splitter in self._splitters.items()}
        self._shows_progress = progress
        self._bar: Any = None

    @property
    def ranks(self) -> list[int]:
        return sorted({key.candidate.rank for key in self.records})

    def get_design_evidence(self) -> dict[int, DesignEvidence]:
        """Return the evidence for each evaluated rank. They are one family of tests, so a new rank changes all."""
        scores = {rank: reference.scores for rank in self.ranks if (reference := self.references.get(rank))}
        if scores.keys() != self._evidence.keys():
            self._evidence = dict(
                zip(scores, collect_design_evidence([*scores.values()], self.plan.context), strict=True)
            )
        return self._evidence

    def get_warm_starts(self, keys: Iterable[CandidateKey]) -> WarmStarts:
        """Return the known λ = 0 fits that the penalized `keys` of one repeat start from."""
        known_keys = {key.unpenalized for key in keys if key.candidate.lam and key.unpenalized in self.records}
        return {key.candidate.rank: self.records[key]["warm_starts"] for key in known_keys}

    def evaluate(self, keys: Iterable[CandidateKey]) -> None:
        """Add the records of `keys`, and of the λ = 0 fits that they start from."""
        missing = {needed for key in keys for needed in (key, key.unpenalized) if needed not in self.records}
        stability_ranks = {key.candidate.rank for key in missing if self.plan.is_stability_key(key)}
        self._add_references({other for rank in stability_ranks for other in _get_reference_ranks(rank)})
        for key in missing:
            if record := self.checkpoints.load_record(self._get_checkpoint_name(key)):
                self.records[key] = record
        batches = sorted(self._iter_batches(missing - self.records.keys()), key=self._estimate_work, reverse=True)
        self._extend_progress(sum(map(self._estimate_work, batches)))
        for index, records in self.runner.run([self._make_task(batch) for batch in batches]):
            for key, record in zip(batches[index], records, strict=True):
                self.records[key] = record
                self.computed_keys.add(key)
                # The next run retries a failed fit.
                if all(self.references.values()) and not any(fit["error"] for fit in record["fits"]):
                    self.checkpoints.save_record(self._get_checkpoint_name(key), record)
            if self._bar is not None:
                self._bar.update(min(self._estimate_work(batches[index]), self._bar.total - self._bar.n))

    def _get_checkpoint_name(self, key: CandidateKey) -> str:
        rank, lam, is_relative = key.candidate
        name = f"{key.cv}_rank{rank}_{'relative' if is_relative else 'lambda'}{lam!r}_repeat{key.repeat}"
        return name if self.plan.is_scored(key) else f"{name}_unscored"

    def _add_references(self, ranks: set[int]) -> None:
        candidates = {rank: self.plan.make_stability_candidate(rank) for rank in sorted(ranks - self.references.keys())}
        starts = self.plan.settings.final_starts
        names = {rank: f"reference_rank{rank}_lambda{each.lam!r}_starts{starts}" for rank, each in candidates.items()}
        for rank, name in names.items():
            if arrays := self.checkpoints.load_arrays(name):
                scores = ComponentScores(*map(arrays.pop, ComponentScores._fields))
                self.references[rank] = Reference(list(arrays.values()), scores)
        pending = [candidate for rank, candidate in reversed(candidates.items()) if rank not in self.references]
        tasks: list[Task] = [(fit_reference, self.plan.splitter, candidate, starts) for candidate in pending]
        for index, reference in self.runner.run(tasks):
            self.references[pending[index].rank] = reference
            if reference:
                factors = {f"factor{axis}": factor for axis, factor in enumerate(reference.factors)}
                self.checkpoints.save_arrays(names[pending[index].rank], factors | reference.scores._asdict())

    def _make_task(self, batch: list[CandidateKey]) -> Task:
        splitter = self._splitters[batch[0].cv]
        candidates = {key.candidate: self.plan.is_scored(key) for key in batch}
        references = {
            key.candidate: [
                reference.factors
                for rank in _get_reference_ranks(key.candidate.rank)
                if (reference := self.references[rank])
            ]
            for key in filter(self.plan.is_stability_key, batch)
        }
        return fit_and_score, splitter, batch[0].repeat, candidates, self.get_warm_starts(batch), references

    def _estimate_work(self, batch: list[CandidateKey]) -> float:
        return self._split_counts[batch[0].cv] * sum(estimate_fit_work(key.candidate.rank) for key in batch)

    def _iter_batches(self, missing: set[CandidateKey]) -> Iterator[list[CandidateKey]]:
        """Batch keys by repeat, to share the prepared splits, and each penalized key with its pending λ = 0 fit."""
        for (cv, _), repeat_keys in groupby(sorted(missing), lambda key: (key.cv, key.repeat)):
            batch_size = min(
                len(missing) // (_TASKS_PER_WORKER * self.runner.worker_count),
                _MAX_FITS_PER_TASK // self._split_counts[cv],
            )
            batch: list[CandidateKey] = []
            for key in repeat_keys:
                has_pending_start = key.candidate.lam and key.unpenalized in missing
                if batch and len(batch) >= batch_size and not has_pending_start:
                    yield batch
                    batch = []
                batch.append(key)
            yield batch

    def _extend_progress(self, work: float) -> None:
        if not self._shows_progress or not work:
            return
        if self._bar is None:
            interval = 1 if _is_interactive() else _LOG_INTERVAL
            layout = "{desc} {percentage:3.0f}%|{bar:20}| {elapsed}, about {remaining} left"
            self._bar = tqdm(
                desc=self.stage, total=work, bar_format=layout, smoothing=0, mininterval=interval, miniters=0, delay=1
            )
        self._bar.total = self._bar.n + work + self.future_work
        self._bar.set_description_str(self.stage, refresh=False)

    def close(self) -> None:
        self.runner.close()
        if self._bar is not None:
            self._bar.total = self._bar.n or self._bar.total
            self._bar.close()
