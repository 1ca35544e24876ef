"""What a worker runs: prepare each split of a repeat once, fit it at several candidates, and score the fits."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from math import nan, sqrt
from typing import Any, NamedTuple

import numpy as np

from rankpick.decomposition.blocks import DataBlock
from rankpick.decomposition.estimator import SparseCP, WarmStart
from rankpick.decomposition.factors import match_components, normalize_columns
from rankpick.decomposition.metrics import (
    HeldOutScorer,
    ResidualMoments,
    compute_residual_moments,
    compute_squared_errors,
    compute_within_feature_covariance,
)
from rankpick.model_selection.evidence import ComponentScores, compute_component_scores
from rankpick.model_selection.reproducibility import UnitFactors, compute_pair_congruences, match_to_reference
from rankpick.model_selection.splitters import RandomStream, Split, Splitter
from rankpick.model_selection.training import Candidate, FitContext, TestSet, TrainingSet
from rankpick.utils.resources import get_available_cores, get_available_memory

_MAX_CACHE_BYTES, _CACHE_BYTES_PER_CELL = 2**30, 20  # of the prepared splits in each process
_MIN_RELATIVE_ERROR = 1e-9  # smaller errors are rounding, and must tie

type Record = dict[str, Any]  # the JSON-serializable fits and scores of one candidate in one repeat
type WarmStarts = Mapping[int, list[WarmStart | None]]  # by rank, the λ = 0 fit of each split
type References = Mapping[Candidate, list[UnitFactors]]  # the models of all the data to find in a candidate's fits


class Reference(NamedTuple):
    """One rank's model of all the data, whose components the `stable` rule assesses."""

    factors: UnitFactors
    scores: ComponentScores


class _TestErrors(NamedTuple):
    """Sums over test cells, from `compute_squared_errors` and `compute_within_feature_covariance`."""

    model: float = nan
    zero: float = nan
    means: float = nan
    covariance: float = nan
    null_variance: float = nan


class PreparedSplit:
    """The training and test data of one split, shared by all its fits."""

    def __init__(self, context: FitContext, splitter: Splitter, repeat: int, index: int, split: Split) -> None:
        self._context, self._splitter, self._repeat, self._index, self.split = context, splitter, repeat, index, split
        self._test_masks = [splitter.get_test_mask(split, repeat, np.asarray(block.values)) for block in context.blocks]
        self._training = TrainingSet(context, split.train, self._test_masks)

    @cached_property
    def _test_sets(self) -> dict[str, TestSet]:
        """If the splitter shares samples, a test set indexes the training rows of its samples."""
        if not self._splitter.shares_samples:
            return {"": self._training.make_test_set(self.split.tests[""])}
        test_sets = {}
        for name, entries in self.split.tests.items():
            train_rows, test_rows = self._splitter.find_shared_rows(self.split.train, entries)
            test_sets[name] = self._training.make_test_set(entries[test_rows], train_rows)
        return test_sets

    @cached_property
    def _feature_means(self) -> np.ndarray:
        return np.nan_to_num(np.concatenate(self._training.feature_means))

    @cached_property
    def _scorer(self) -> HeldOutScorer:
        rng = self._splitter.make_rng(self._repeat, RandomStream.FEATURE_ORDER)
        return HeldOutScorer(self._test_sets[""].blocks, self._context.rotates_cells, rng)

    def iter_fits(self, candidates: Iterable[Candidate], warm_starts: WarmStarts) -> Iterator[SparseCP | str]:
        """Yield each candidate's fit or error message. A rank absent from `warm_starts` must start with λ = 0."""
        by_rank = {rank: by_split[self._index] for rank, by_split in warm_starts.items()}
        for candidate in candidates:
            try:
                if not candidate.lam:
                    rng = self._splitter.make_rng(self._repeat, RandomStream.STARTS, self._index, candidate.rank)
                    fit = self._context.fit_unpenalized(self._training.data, candidate.rank, self._context.starts, rng)
                    by_rank[candidate.rank] = fit.warm_start_
                elif warm_start := by_rank.get(candidate.rank):
                    fit = self._context.fit_penalized(self._training.data, candidate, warm_start)
                else:
                    raise ArithmeticError("the fit at λ = 0 failed")
            except (ArithmeticError, ValueError) as error:
                yield f"{type(error).__name__}: {error}"
            else:
                yield fit

    def score(self, fit: SparseCP, test_name: str) -> _TestErrors:
        blocks, effects = self._test_sets[test_name]
        offsets = self._training.compute_offsets(fit.factors_, effects)
        if not self._splitter.shares_samples:
            moments = self._scorer.compute_moments(fit.factors_, fit.noise_sd_, self._context.nonneg[1], offsets)
        else:
            moments = compute_residual_moments(blocks, fit.factors_, offsets)
        if self._test_masks[0] is not None:  # condition the held-out cells on the training cells
            kept = [
                DataBlock(training.values, test.indices, test.precision)
                for training, test in zip(self._training.blocks, blocks, strict=True)
            ]
            moments = ResidualMoments(*np.subtract(moments, compute_residual_moments(kept, fit.factors_, offsets)))
        squared_errors = compute_squared_errors(moments, self._feature_means)
        return _TestErrors(*squared_errors, *compute_within_feature_covariance(moments))


def _prepare_splits(context: FitContext, splitter: Splitter, repeat: int) -> Iterable[PreparedSplit]:
    """Return the splits of `repeat`. They cost more to prepare than to fit, so they are cached while memory allows."""
    cache, key = context.cache, (splitter.name, repeat)
    if key in cache:
        return cache[key]
    splits = splitter.split(repeat)
    prepared = (PreparedSplit(context, splitter, repeat, index, split) for index, split in enumerate(splits))
    byte_count = (len(cache) + 1) * len(splits) * context.cell_count * _CACHE_BYTES_PER_CELL
    if byte_count > min(_MAX_CACHE_BYTES, get_available_memory() / (4 * get_available_cores())):
        return prepared
    return cache.setdefault(key, list(prepared))


def _get_unit_factors(fit: SparseCP | str) -> UnitFactors | None:
    return None if isinstance(fit, str) else [normalize_columns(factor)[0] for factor in fit.factors_]


class _RecordBuilder:
    """Accumulates one candidate's fits to the splits of a repeat."""

    def __init__(self, context: FitContext, is_scored: bool) -> None:
        self._context, self._is_scored = context, is_scored
        self.fits: list[dict[str, Any]] = []
        self.splits: list[Split] = []
        self.models: list[UnitFactors | None] = []
        self.warm_starts: list[WarmStart | None] = []
        self.errors: dict[str, _TestErrors] = {}

    def add_fit(self, prepared: PreparedSplit, fit: SparseCP | str, keep_warm_start: bool) -> None:
        name = prepared.split.name
        self.splits.append(prepared.split)
        if self._is_scored:
            for test_name in prepared.split.tests:
                errors = _TestErrors() if isinstance(fit, str) else prepared.score(fit, test_name)
                self.errors[f"{name} on {test_name}" if test_name else name] = errors
            factors = _get_unit_factors(fit)
            self.models.append(factors and self._context.merge_profiles(factors))
        self.warm_starts.append(fit.warm_start_ if keep_warm_start and not isinstance(fit, str) else None)
        if isinstance(fit, str):
            self.fits.append({"split": name, "converged": False, "error": fit})
            return
        self.fits.append(
            {
                "split": name,
                "converged": fit.converged_,
                "error": "",
                "objective": fit.loss_[-1],
                "iterations": len(fit.loss_),
                "alive": fit.active_count_,
                "features_per_component": np.count_nonzero(fit.factors_[0]) / max(fit.active_count_, 1),
                "starts_agreeing": fit.starts_agreeing_,
            }
        )

    def build(self, splitter: Splitter, references: list[UnitFactors]) -> Record:
        record, splits = {"fits": self.fits, "warm_starts": self.warm_starts}, self.splits
        if not self._is_scored:
            return record
        names, errors = list(self.errors), _TestErrors(*np.array(list(self.errors.values())).T)
        total = np.where(errors.zero == 0, nan, errors.zero)
        columns = np.array([np.maximum(errors.model / total, _MIN_RELATIVE_ERROR), errors.model, errors.means / total])
        if splitter.pools_errors:
            names, columns = ["both halves"], columns.mean(axis=1, keepdims=True)
        scores: list[dict[str, Any]] = [
            {"metric": "sse", "split": name, "value": value, "raw_sse": raw_sse, "baseline": baseline}
            for name, value, raw_sse, baseline in zip(names, *columns.tolist(), strict=True)
        ]
        congruences = compute_pair_congruences(splitter, splits, self.models)
        for a, b in splitter.get_pairs(splits):
            score: dict[str, Any] = {"metric": "fms", "split": f"{splits[a].name} vs {splits[b].name}", "value": nan}
            if (congruence := congruences.get((a, b))) is not None:
                matches = np.sort(congruence[match_components(congruence)])[::-1]
                score |= {"value": float(matches.mean()), "matches": matches.tolist()}
            scores.append(score)
        structure_z = float(np.nansum(errors.covariance) / (sqrt(np.nansum(errors.null_variance)) or 1.0))
        reference_matches = {
            str(reference[0].shape[1]): np.array(
                match_to_reference(splits, self.models, congruences, self._context.merge_profiles(reference))[0]
            ).tolist()
            for reference in references
        }
        return record | {"scores": scores, "structure_z": structure_z, "reference_matches": reference_matches}


def fit_and_score(
    context: FitContext,
    splitter: Splitter,
    repeat: int,
    candidates: Mapping[Candidate, bool],
    warm_starts: WarmStarts,
    references: References,
) -> list[Record]:
    """Fit every split of `repeat` at each candidate, and return their records. The values say which to score."""
    builders = [_RecordBuilder(context, is_scored) for is_scored in candidates.values()]
    for prepared in _prepare_splits(context, splitter, repeat):
        for builder, candidate, fit in zip(
            builders, candidates, prepared.iter_fits(candidates, warm_starts), strict=True
        ):
            builder.add_fit(prepared, fit, keep_warm_start=not candidate.lam)
    return [
        builder.build(splitter, references.get(candidate, []))
        for builder, candidate in zip(builders, candidates, strict=True)
    ]


def fit_unit_factors(
    context: FitContext, splitter: Splitter, repeat: int, candidate: Candidate, warm_starts: WarmStarts
) -> list[UnitFactors | None]:
    """Repeat the fits of `fit_and_score` and return their factors, which are too large to keep in every record."""
    return [
        _get_unit_factors(fit)
        for prepared in _prepare_splits(context, splitter, repeat)
        for fit in prepared.iter_fits([candidate], warm_starts)
    ]


def fit_reference(context: FitContext, splitter: Splitter, candidate: Candidate, start_count: int) -> Reference | None:
    """Fit all the data at `candidate` as the splits are fitted, but from `start_count` starts. None if that fails."""
    data, rng = context.full_set.data, splitter.make_rng(0, RandomStream.FINAL_STARTS, candidate.rank)
    try:
        unpenalized = context.fit_unpenalized(data, candidate.rank, start_count, rng)
        fit = context.fit_penalized(data, candidate, unpenalized.warm_start_) if candidate.lam else unpenalized
    except ArithmeticError, ValueError:
        return None
    scores = compute_component_scores(context.full_set, fit.factors_, unpenalized.noise_sd_, splitter.units)
    return Reference([normalize_columns(factor)[0] for factor in fit.factors_], scores)
