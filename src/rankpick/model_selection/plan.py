"""A dataset and its settings, validated against each other and resolved into splitters and initial grids."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress, product
from math import ceil, log2, prod, sqrt
from typing import NamedTuple

import numpy as np

from rankpick.config.settings import CPSettings
from rankpick.context import Context
from rankpick.decomposition.nuisance import center_values
from rankpick.exceptions import InputError
from rankpick.io import BlockDataset, Dataset, get_blocks
from rankpick.io.blocks import get_factor_axes, get_subjects
from rankpick.model_selection.coupling import assign_factor_rows, weight_blocks
from rankpick.model_selection.screening import find_gross_cells, is_mostly_offset, require_tensor, require_variation
from rankpick.model_selection.splitters import HalfSplitter, Splitter, make_splitter, make_stability_splitter
from rankpick.model_selection.training import Block, Candidate, FitContext
from rankpick.preprocessing.nuisance import compute_feature_means, make_nuisance_design
from rankpick.preprocessing.pipeline import resolve_center
from rankpick.utils.labels import encode_labels
from rankpick.utils.text import suggest_name

_RANK_GRID = (1, 2, 3, 4, 5, 6, 8, 11, 15, 20, 27, 36, 50)
_MAX_LAMBDA_COUNT = 11
_OVERVIEW_REPEATS = 2
_BLOCK_LAMBDAS = (0.0, 1.0, 2.0, 3.0, 4.0)  # in noise SDs; beyond two standard errors, λ empties the noisier blocks
_MIN_TRAINING_ENTRIES = 2  # of each block
_STABILITY_LAMBDA = 2.0  # in residual SDs: it zeroes the feature loadings under one standard error


class CandidateKey(NamedTuple):
    """One candidate in one repeat of the splitter named `cv`: the unit of evaluation and of checkpoints."""

    cv: str
    repeat: int
    candidate: Candidate

    @property
    def unpenalized(self) -> CandidateKey:
        return self._replace(candidate=Candidate(self.candidate.rank))


@dataclass(frozen=True, eq=False)
class SearchPlan:
    """Everything about a search that is known before the first fit."""

    dataset: Dataset | BlockDataset  # with each block's `center` resolved
    settings: CPSettings
    fit_context: FitContext  # with the samples on axis 1
    splitter: Splitter  # for the held-out error
    stability_splitter: Splitter  # for reproducibility
    gross_indices: dict[str, tuple[np.ndarray, ...]]  # by block, of the values that are treated as missing
    offset_blocks: list[str]  # centered because the feature means dominate their data
    is_full_grid: bool  # whether every rank is evaluated at every λ
    initial_rank_count: int
    context: Context | None  # the covariates that can confirm components; no fit depends on them

    @property
    def cv(self) -> str:
        return self.splitter.name

    @property
    def repeat_count(self) -> int:
        return self.settings.bootstraps if self.splitter.is_random else 1

    @cached_property
    def split_count(self) -> int:
        return self.splitter.split_count

    @property
    def sparse_modes(self) -> list[str]:
        return self._get_mode_names(self.fit_context.sparse)

    @property
    def nonneg_modes(self) -> list[str]:
        return self._get_mode_names(self.fit_context.nonneg)

    def _get_mode_names(self, flags: tuple[bool, ...]) -> list[str]:
        return [self.dataset.modes[axis] for axis in compress(get_factor_axes(self.dataset), flags)]

    @property
    def compares_penalized_fits(self) -> bool:
        """Whether reproducibility is measured at a mild penalty, as it is if the reported model may be sparse."""
        return self.fit_context.sparse[0] and (self.settings.lambdas is None or any(self.settings.lambdas))

    @cached_property
    def min_train_shape(self) -> tuple[int, ...]:
        feature_count, _, *rest = self.fit_context.shape
        return feature_count, min(len(split.train) for split in self.splitter.split(0)), *rest

    @property
    def max_identifiable_rank(self) -> int:
        """The highest rank at which a generic tensor of shape `min_train_shape` has a unique decomposition."""
        shape = sorted(self.min_train_shape)
        parameter_bound = prod(shape) // (sum(shape) - len(shape) + 1)
        return max(1, min(parameter_bound, prod(shape[:-1]) - sum(length - 1 for length in shape[:-1])))

    def require_rank(self, rank: int, key: str) -> None:
        """Raise InputError if a lower rank already fits any training set exactly. `key` starts the message."""
        if rank > (exact_rank := prod(sorted(self.min_train_shape)[:-1])):
            raise InputError(
                f"{key}: rank {rank} is too high for the training sets. The smallest is "
                f"{' × '.join(map(str, self.min_train_shape))}, which rank {exact_rank} fits exactly whatever it "
                f"holds. Keep to {self.max_identifiable_rank} or less, the most that it can identify."
            )

    @property
    def rank_grid(self) -> list[int]:
        """The ranks through which an automatic search is extended."""
        return sorted({min(rank, self.max_identifiable_rank) for rank in _RANK_GRID})

    @property
    def initial_ranks(self) -> list[int]:
        return self.settings.ranks or self.rank_grid[: self.initial_rank_count]

    @property
    def _lambda_exponent(self) -> float:
        """With k sparse modes, λ has the data's units to the power 2 − 1/k."""
        return 2 - 1 / sum(self.fit_context.sparse)

    def round_lambda(self, lam: float) -> float:
        """Round to three digits in the data's units, so that rescaled data get the same grid."""
        return float(f"{float(f'{lam ** (1 / self._lambda_exponent):.3g}') ** self._lambda_exponent:.10g}")

    @property
    def has_fixed_lambdas(self) -> bool:
        """Whether the λ grid is not refined: it was given, or λ is in the noise SDs of several blocks' features."""
        context = self.fit_context
        return self.settings.lambdas is not None or (
            len(context.blocks) > 1 and sum(context.sparse) == context.sparse[0]
        )

    @cached_property
    def lambdas(self) -> list[float]:
        """0 and the given penalties, or a geometric grid from below the noise to the λ that empties a training fit.

        The lower end depends on the features' SDs, so a dominant mean profile does not raise it.
        """
        context = self.fit_context
        if self.settings.lambdas is not None or not any(context.sparse):
            return sorted({0.0, *(self.settings.lambdas or [])})
        if self.has_fixed_lambdas:
            return list(_BLOCK_LAMBDAS)
        sds_by_block, norms_by_block, exponent = [], [], self._lambda_exponent
        for block in context.full_set.blocks:
            values = center_values(block) / block.penalty_weight
            sds_by_block.append(np.sqrt(compute_feature_means((values - compute_feature_means(values)[:, None]) ** 2)))
            slices = np.moveaxis(np.nan_to_num(values).reshape(block.values.shape), context.sparse.index(True), 0)
            norms_by_block.append(np.linalg.norm(slices.reshape(len(slices), -1), axis=1))
        if not ((sds := np.concatenate(sds_by_block)) > 0).any():
            return [0.0]
        median_sd = float(np.median(sds[sds > 1e-9 * np.nanmax(sds)]))
        norms = np.concatenate(norms_by_block) * sqrt(self.min_train_shape[1] / context.shape[1])
        # Several sparse modes share the penalty, which then grows more slowly than a component's 1-norm.
        low = 0.2 * median_sd * (median_sd * sqrt(len(norms))) ** (exponent - 1)
        high = max(1.8 * norms.max() * (norms.sum() / 10) ** (exponent - 1), 4 * low)
        count = min(_MAX_LAMBDA_COUNT, ceil(log2(high / low)) + 1)
        return [0.0, *(self.round_lambda(lam) for lam in np.geomspace(low, high, count))]

    @property
    def overview_grid(self) -> tuple[list[float], int]:
        """The penalties and the repeat count at which every rank is evaluated."""
        if self.is_full_grid or len(self.lambdas) == 1:
            return self.lambdas, self.repeat_count
        return [0.0, *self.lambdas[1:][len(self.lambdas) // 6 :: 2][:3]], min(self.repeat_count, _OVERVIEW_REPEATS)

    def make_cv_keys(
        self, ranks: Iterable[int], lambdas: Iterable[float], repeat_count: int | None = None
    ) -> list[CandidateKey]:
        """Return the keys that cross-validate each rank at each λ."""
        grid = product(range(repeat_count or self.repeat_count), ranks, lambdas)
        return [CandidateKey(self.cv, repeat, Candidate(rank, lam)) for repeat, rank, lam in grid]

    def make_stability_candidate(self, rank: int) -> Candidate:
        """Return the candidate at which the reproducibility of `rank` is measured."""
        return Candidate(rank, _STABILITY_LAMBDA, True) if self.compares_penalized_fits else Candidate(rank)

    def is_stability_key(self, key: CandidateKey) -> bool:
        is_stability_candidate = key.candidate == self.make_stability_candidate(key.candidate.rank)
        return is_stability_candidate and key.cv == self.stability_splitter.name

    def is_scored(self, key: CandidateKey) -> bool:
        """Whether any table reads the scores of `key`. If not, its fits serve only as warm starts."""
        return self.is_stability_key(key) or (key.cv == self.cv and key.repeat < self.repeat_count)

    def make_stability_keys(self, ranks: Iterable[int], repeat_count: int) -> list[CandidateKey]:
        """Return the keys that measure each rank's reproducibility."""
        grid = product(range(repeat_count), map(self.make_stability_candidate, ranks))
        return [CandidateKey(self.stability_splitter.name, repeat, candidate) for repeat, candidate in grid]

    def make_rank_keys(self, ranks: list[int]) -> list[CandidateKey]:
        """Return the keys that add `ranks` to a search."""
        return self.make_cv_keys(ranks, [0.0]) + self.make_stability_keys(ranks, self.settings.bootstraps)


class _ScreenedBlock(NamedTuple):
    dataset: Dataset  # with `center` resolved
    values: np.ndarray  # with the samples on axis 1, and NaN for gross values
    gross_indices: tuple[np.ndarray, ...]
    is_centered_for_offset: bool


def _screen_block(name: str, dataset: Dataset, settings: CPSettings) -> _ScreenedBlock:
    try:
        require_variation(dataset)
    except InputError as error:
        raise InputError(f"blocks.{name}: {error}" if name else str(error)) from None
    values = dataset.values
    gross_indices = np.nonzero(np.zeros([1] * values.ndim)) if settings.keep_gross_values else find_gross_cells(values)
    if len(gross_indices[0]):
        values = values.copy()
        values[gross_indices] = np.nan
    preprocess = resolve_center(dataset.preprocess, settings.nonneg_modes)
    if values.ndim == 2 and preprocess.center == "within_sample":
        raise InputError(
            f"blocks.{name}: `center: within_sample` leaves nothing of a matrix, which has one library per sample. "
            "Set `center: true` under this block's `preprocess`."
        )
    is_centered_for_offset = not preprocess.center and is_mostly_offset(values)
    if is_centered_for_offset or (values.ndim == 2 and preprocess.center == "across_samples"):
        preprocess = preprocess.model_copy(update={"center": True})
    values = np.ascontiguousarray(values.transpose(get_factor_axes(dataset)))
    return _ScreenedBlock(replace(dataset, preprocess=preprocess), values, gross_indices, is_centered_for_offset)


def _make_mode_flags(names: list[str], key: str, dataset: Dataset | BlockDataset) -> tuple[bool, ...]:
    """Flag the factors that `names` select. With blocks, any block's name for a mode selects that mode in all."""
    positions = {
        source.modes[axis]: position
        for source in (*get_blocks(dataset).values(), dataset)
        for position, axis in enumerate(get_factor_axes(source))
    }
    for name in names:
        if name not in positions:
            raise InputError(f"{key}: the data have no mode '{name}'. {suggest_name(name, positions)}")
    return tuple(position in map(positions.get, names) for position in range(len(dataset.modes)))


def _make_fit_context(
    dataset: Dataset | BlockDataset, screened: list[_ScreenedBlock], settings: CPSettings
) -> FitContext:
    sparse_modes = [dataset.modes[0]] if settings.sparse_modes is None else settings.sparse_modes
    if not sparse_modes and any([*(settings.lambdas or []), settings.final_lambda]):
        raise InputError("sparse_modes is empty, so λ would penalise nothing. Name a mode, or use `lambdas: [0]`.")
    entries, weights = [np.arange(len(dataset.samples))], [1.0]
    if isinstance(dataset, BlockDataset):
        entries, weights = list(dataset.entries.values()), list(dataset.weights.values())
    datasets = [block.dataset for block in screened]
    rows_by_mode = [entries, *(assign_factor_rows(datasets, position) for position in range(2, len(dataset.modes)))]
    blocks = [
        Block(
            block.values.reshape(-1, *map(len, indices)),
            make_nuisance_design(block.dataset, block.dataset.preprocess, subject_effect=bool(settings.subject_effect)),
            indices,
        )
        for block, indices in zip(screened, zip(*rows_by_mode, strict=True), strict=True)
    ]
    context = FitContext(
        tuple(blocks),
        _make_mode_flags(sparse_modes, "sparse_modes", dataset),
        _make_mode_flags(settings.nonneg_modes, "nonneg_modes", dataset),
        settings.weight_penalty,
        settings.starts,
        settings.tol,
        settings.max_iter,
    )
    return weight_blocks(context, weights)


def _balance_blocks(splitter: Splitter, context: FitContext, names: list[str], repeat_count: int) -> Splitter:
    """Stratify halves by the blocks that each subject has. Raises InputError if a training set lacks a block."""
    has_block = np.array([np.isin(np.arange(context.shape[1]), block.indices[0]) for block in context.blocks])
    if has_block.all():
        return splitter
    if isinstance(splitter, HalfSplitter):
        groups = splitter.groups * (splitter.groups != splitter.units).any()  # without `group`, each unit is its own
        splitter = replace(splitter, groups=encode_labels(list(map(str, np.c_[groups, has_block.T].tolist()))))
    for split in (split for repeat in range(repeat_count) for split in splitter.split(repeat)):
        for name, count in zip(names, has_block[:, split.train].sum(axis=1), strict=True):
            if count < _MIN_TRAINING_ENTRIES:
                raise InputError(
                    f"blocks.{name}: the training set '{split.name}' of `cv: {splitter.name}` has {count} of this "
                    f"block's subjects, and needs {_MIN_TRAINING_ENTRIES}. Use `cv: auto`, or omit the block."
                )
    return splitter


def make_plan(
    dataset: Dataset | BlockDataset,
    settings: CPSettings,
    context: Context | None,
    is_full_grid: bool,
    initial_rank_count: int,
) -> SearchPlan:
    """Screen `dataset`, and resolve the settings that depend on it."""
    screened = {name: _screen_block(name, block, settings) for name, block in get_blocks(dataset).items()}
    blocks = {name: block.dataset for name, block in screened.items()}
    require_tensor(blocks.values())
    dataset = replace(dataset, blocks=blocks) if isinstance(dataset, BlockDataset) else blocks[""]
    splitter = make_splitter(get_subjects(dataset), settings.cv, settings.seed)
    fit_context = _make_fit_context(dataset, list(screened.values()), settings)
    splitter, stability_splitter = (
        _balance_blocks(each, fit_context, list(blocks), settings.bootstraps)
        for each in (splitter, make_stability_splitter(splitter))
    )
    plan = SearchPlan(
        dataset,
        settings,
        fit_context,
        splitter,
        stability_splitter,
        {name: block.gross_indices for name, block in screened.items()},
        [name for name, block in screened.items() if block.is_centered_for_offset],
        is_full_grid,
        initial_rank_count,
        context,
    )
    plan.require_rank(max(settings.ranks or [1]), "ranks")
    plan.require_rank(settings.final_rank or 1, "final_rank")
    return plan
