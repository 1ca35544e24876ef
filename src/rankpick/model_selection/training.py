"""The data that all fits of a search share, and their preparation as a training set or a test set."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, lru_cache
from hashlib import sha256
from typing import Any, NamedTuple
from uuid import uuid4

import numpy as np

from rankpick.decomposition.blocks import DataBlock
from rankpick.decomposition.data import PreparedData
from rankpick.decomposition.estimator import SparseCP, WarmStart
from rankpick.decomposition.factors import khatri_rao, normalize_columns
from rankpick.decomposition.metrics import FEW_FEATURES
from rankpick.decomposition.nuisance import FittedNuisance
from rankpick.model_selection.splitters import RandomStream, Splitter
from rankpick.preprocessing.nuisance import NuisanceDesign, compute_feature_means

_METHOD_VERSION = 14  # increment when fits or scores change, to invalidate checkpoints
_MIN_TOL, _TOL_PER_PARAMETER = 1e-5, 3e-4


class Candidate(NamedTuple):
    """A rank and a penalty. If `is_relative`, `lam` is in residual SDs and penalizes only the features."""

    rank: int
    lam: float = 0.0
    is_relative: bool = False


@dataclass(frozen=True, eq=False)
class Block:
    """One data type."""

    values: np.ndarray  # (n_features, n_entries, ...), screened, and neither centered nor scaled
    design: NuisanceDesign
    indices: tuple[np.ndarray, ...]  # for each axis after the first, its rows in the shared factor
    weight: float = 1.0  # multiplies the values, after `design` is applied
    penalty_weight: float = 1.0  # multiplies λ
    feature_scales: np.ndarray | float = 1.0  # divide the features, in addition to `design.scale`

    def find_entries(self, shared_entries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the positions in `shared_entries` of those that the block has, and their ascending indices in it."""
        lookup = np.full(max(self.indices[0].max(), shared_entries.max()) + 1, -1)
        lookup[self.indices[0]] = np.arange(len(self.indices[0]))
        positions = np.flatnonzero(lookup[shared_entries] >= 0)
        positions = positions[lookup[shared_entries[positions]].argsort()]
        return positions, lookup[shared_entries[positions]]


@lru_cache(maxsize=1)
def _get_cache(token: str) -> dict[Any, Any]:
    return {}


@dataclass(frozen=True, eq=False)
class FitContext:
    """The data and the `CPSettings` that all fits of a search share."""

    blocks: tuple[Block, ...]  # factor 0 stacks their features, and factor 1 holds the samples
    sparse: tuple[bool, ...]  # by factor
    nonneg: tuple[bool, ...]
    weight_penalty: float
    starts: int
    tol: float | None
    max_iter: int
    token: str = field(default_factory=lambda: uuid4().hex, init=False)  # shared by its copies in workers

    @property
    def cache(self) -> dict[Any, Any]:
        """Prepared data, which outlive a worker's task. A process keeps only those of its latest context."""
        return _get_cache(self.token)

    @property
    def full_set(self) -> TrainingSet:
        """All the data as a training set."""
        return self.cache.get("full") or self.cache.setdefault("full", TrainingSet(self))

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each factor."""
        by_mode = zip(*(block.indices for block in self.blocks), strict=True)
        lengths = [int(np.concatenate(indices).max()) + 1 for indices in by_mode]
        return sum(len(block.values) for block in self.blocks), *lengths

    @property
    def cell_count(self) -> int:
        return sum(block.values.size for block in self.blocks)

    @property
    def rotates_cells(self) -> list[bool]:
        """For each block, whether test samples are scored by cell, since a few features could be held out whole."""
        return [len(block.values) < FEW_FEATURES for block in self.blocks]

    def split_features(self, array: np.ndarray) -> list[np.ndarray]:
        """Return each block's rows of `array`, whose axis 0 stacks the blocks' features. They are views."""
        return np.split(array, np.cumsum([len(block.values) for block in self.blocks])[:-1])

    def split_factors(self, factors: Sequence[np.ndarray]) -> list[list[np.ndarray]]:
        """Return each block's rows of every factor but that of the samples."""
        return [
            [loadings, *(factor[rows] for factor, rows in zip(factors[2:], block.indices[1:], strict=True))]
            for block, loadings in zip(self.blocks, self.split_features(factors[0]), strict=True)
        ]

    def merge_profiles(self, factors: list[np.ndarray]) -> list[np.ndarray]:
        """Return unit-norm `factors` in a form whose congruence is that of the components.

        A block with its own times can exchange sign and scale between its feature and time loadings. If there is
        one, the result is two factors: the products of those loadings, and the samples.
        """
        if all(block.values.shape[2:] == tuple(map(len, factors[2:])) for block in self.blocks):
            return factors
        products = [khatri_rao(own) for own in self.split_factors(factors)]
        return [normalize_columns(np.vstack(products))[0], factors[1]]

    def compute_hash(self, splitter: Splitter) -> str:
        """Return a digest of everything that determines the fits under `splitter`."""
        digest = sha256()

        def encode_array(array: np.ndarray) -> tuple[int, ...]:
            digest.update(np.ascontiguousarray(array).ravel().data)
            return array.shape

        blocks = [vars(block) | {"design": vars(block.design)} for block in self.blocks]
        content = [_METHOD_VERSION, vars(self) | {"blocks": blocks, "token": None}, splitter.name, asdict(splitter)]
        digest.update(json.dumps(content, default=encode_array).encode())
        return digest.hexdigest()[:24]

    def _make_estimator(self, data: PreparedData, rank: int, precise: bool) -> SparseCP:
        # Cross-validation scores do not benefit from a tolerance below the sampling error of the loadings.
        tol = _MIN_TOL if precise else max(_MIN_TOL, _TOL_PER_PARAMETER * rank * sum(data.shape) / data.observed_count)
        return SparseCP(
            rank,
            [0.0] * len(self.sparse),
            np.flatnonzero(self.nonneg).tolist(),
            tol=self.tol or tol,
            n_iter_max=self.max_iter,
            weight_penalty=self.weight_penalty,
            race_starts=True,
            precise=precise,
        )

    def fit_unpenalized(
        self, data: PreparedData, rank: int, start_count: int, rng: np.random.Generator, precise: bool = False
    ) -> SparseCP:
        """Return the best of `start_count` initializations at λ = 0."""
        estimator = self._make_estimator(data, rank, precise)
        # From sample loadings of mixed sign, a shared course can converge to a batch effect plus an arm effect.
        if any(block.design.remove for block in self.blocks):
            estimator.set_params(init=(None, [rng.random((length, rank)) for length in data.shape]))
        return estimator.set_params(random_state=rng, n_initializations=start_count).fit(data)

    def _set_penalty(self, estimator: SparseCP, candidate: Candidate, warm_start: WarmStart) -> SparseCP:
        penalized = [axis == 0 for axis in range(len(self.sparse))] if candidate.is_relative else self.sparse
        estimator.set_params(init=warm_start, n_initializations=1, relative_lambdas=candidate.is_relative)
        if len(self.blocks) > 1:  # swaps would trade the components of noisier blocks for those of the clearest one
            estimator.set_params(swap_threshold=0)
        return estimator.set_params(lambdas=[candidate.lam * is_penalized for is_penalized in penalized])

    def fit_penalized(self, data: PreparedData, candidate: Candidate, warm_start: WarmStart) -> SparseCP:
        """Fit a training set from `warm_start`, its fit at λ = 0."""
        estimator = self._make_estimator(data, candidate.rank, precise=False)
        return self._set_penalty(estimator, candidate, warm_start).fit(data)

    def fit_full_set(self, candidate: Candidate, start_count: int, splitter: Splitter) -> tuple[SparseCP, SparseCP]:
        """Return the fits to all the data at λ = 0 and at `candidate`, where random starts may rival the warm start."""
        data, rng = self.full_set.data, splitter.make_rng(0, RandomStream.FINAL_STARTS, candidate.rank)
        unpenalized = self.fit_unpenalized(data, candidate.rank, start_count, rng, precise=True)
        penalized = self._set_penalty(replace(unpenalized), candidate, unpenalized.warm_start_)
        if candidate.lam and penalized.swap_threshold:
            penalized.set_params(n_initializations=1 + start_count)
        return unpenalized, penalized.fit(data)


class TestSet(NamedTuple):
    """Held-out blocks less the training set's fixed effects, and their design matrices (n_libraries, n_effects)."""

    blocks: list[DataBlock]
    effects: list[np.ndarray]


class TrainingSet:
    """Some `entries` of the sample axis less each block's held-out `masks`, with nuisance terms from them alone.

    `blocks` has the values less the fixed effects, with the W that lets a fit revise those effects.
    """

    def __init__(
        self, context: FitContext, entries: np.ndarray | None = None, masks: Sequence[np.ndarray | None] = ()
    ) -> None:
        self.context, self.nuisances, self.blocks = context, [], []
        entries = np.arange(context.shape[1]) if entries is None else entries
        for block, mask in zip(context.blocks, masks or [None] * len(context.blocks), strict=True):
            rows, own_entries = block.find_entries(entries)
            values = np.asarray(block.values).take(own_entries, axis=1)  # a np.memmap in worker processes
            if mask is not None:
                values[mask] = np.nan
            nuisance = FittedNuisance.fit(block.design, values, own_entries)
            nuisance = replace(nuisance, scales=nuisance.scales * block.feature_scales / block.weight)
            values = nuisance.adjust(block.design, values, own_entries).values
            observed = ~np.isnan(values).all(axis=0).ravel()
            precision = nuisance.make_precision(block.design, own_entries).restrict(observed)
            self.nuisances.append(nuisance)
            self.blocks.append(DataBlock(values, [rows, *block.indices[1:]], precision, block.penalty_weight))

    @cached_property
    def data(self) -> PreparedData:
        return PreparedData(self.blocks)

    @cached_property
    def feature_means(self) -> list[np.ndarray]:
        """For each block, the means of its adjusted features. NaN marks a feature without training data."""
        return [compute_feature_means(block.values) for block in self.blocks]

    def make_test_set(self, entries: np.ndarray, rows: np.ndarray | None = None) -> TestSet:
        """Adjust the data of `entries`, which have the `rows` of the sample factor (by default 0, 1, 2, …)."""
        test_set = TestSet([], [])
        for block, nuisance, means in zip(self.context.blocks, self.nuisances, self.feature_means, strict=True):
            positions, own_entries = block.find_entries(entries)
            values = np.asarray(block.values).take(own_entries, axis=1)
            if not len(positions):  # the block lacks all of `entries`, so the first stands in, with every cell missing
                positions = own_entries = np.zeros(1, dtype=int)
                values = np.full_like(np.asarray(block.values)[:, :1], np.nan)
            adjusted = nuisance.adjust(block.design, values, own_entries)
            adjusted.values[np.isnan(means)] = np.nan  # a feature without training data cannot be scored
            indices = [positions if rows is None else rows[positions], *block.indices[1:]]
            test_set.blocks.append(DataBlock(adjusted.values, indices, adjusted.precision))
            test_set.effects.append(nuisance.select_effects(block.design, own_entries))
        return test_set

    def compute_offsets(self, factors: Sequence[np.ndarray], effects: list[np.ndarray]) -> list[np.ndarray | None]:
        """Return the part of each component's library scores that `nuisances` removes with the design `effects`."""
        return [
            matrix @ block.precision.fit_fixed_effects(block.compute_design(factors).T).T if matrix.size else None
            for block, matrix in zip(self.blocks, effects, strict=True)
        ]
