"""Transforms of raw values, each defined by one class in `TRANSFORMS`.

Matrices are (n_features, n_libraries) floats, and NaN stays NaN. A fitted transform treats each library independently.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from rankpick.config.data import Preprocess

_MIN_DISPERSION = 1e-8
_TREND_FEATURE_COUNT = 1000
_MIN_COMPLETE_FEATURES = 20
_CHUNK_LIBRARIES = 32


def iter_row_chunks(values: np.ndarray) -> Iterator[np.ndarray]:
    """Yield unfolded views of a few features at a time, which bounds the size of temporary arrays."""
    matrix = values.reshape(len(values), -1)
    step = max(1, (1 << 16) // matrix.shape[1])
    return (matrix[start : start + step] for start in range(0, len(matrix), step))


def compute_library_totals(matrix: np.ndarray) -> np.ndarray:
    """Return the column sums, ignoring NaN."""
    return np.sum([np.nansum(rows, axis=0) for rows in iter_row_chunks(matrix)], axis=0)


def _compute_row_means(matrix: np.ndarray, divisors: np.ndarray | float = 1.0) -> np.ndarray:
    """Return the row means of `matrix / divisors`, ignoring NaN. A row without values has mean 0."""
    sums = np.concatenate([np.nansum(rows / divisors, axis=1) for rows in iter_row_chunks(matrix)])
    return sums / np.maximum(np.count_nonzero(~np.isnan(matrix), axis=1), 1)


@dataclass
class Transform:
    """The identity transform, and the base class of the others. Fields hold the fitted state."""

    is_count_transform: ClassVar[bool] = False  # takes non-negative abundances to a log scale
    normalizes_libraries: ClassVar[bool] = False  # undefined for a library of zeros

    pseudocount: float | None = None
    reference: np.ndarray = field(default_factory=lambda: np.empty(0), repr=False)  # (n_features,), if it normalizes
    details: str = ""  # a Methods sentence on what was estimated

    def fit_transform(self, matrix: np.ndarray) -> None:
        """Estimate the state from `matrix`, and transform it in place."""
        self.transform(matrix, np.arange(len(matrix)))

    def transform(self, matrix: np.ndarray, feature_indices: np.ndarray) -> None:
        """Transform `matrix` in place. Its rows are the training features at `feature_indices`."""

    def describe(self) -> str:
        """Return a phrase that follows "Values were", or "" if the values are unchanged."""
        return ""


class Log1p(Transform):
    """log(x + pseudocount), with a default pseudocount of 1."""

    is_count_transform = True

    def transform(self, matrix: np.ndarray, feature_indices: np.ndarray) -> None:
        if self.pseudocount is None:
            np.log1p(matrix, out=matrix)
        else:
            matrix += self.pseudocount
            np.log(matrix, out=matrix)

    def describe(self) -> str:
        return f"transformed to log(x + {self.pseudocount or 1:.3g})"


class Log2CPM(Transform):
    """log₂(counts per million + pseudocount). `reference` holds each feature's mean share of a library."""

    is_count_transform = normalizes_libraries = True

    def fit_transform(self, matrix: np.ndarray) -> None:
        self.reference = _compute_row_means(matrix, compute_library_totals(matrix))
        super().fit_transform(matrix)

    def transform(self, matrix: np.ndarray, feature_indices: np.ndarray) -> None:
        # Absent features are assumed to have their training share of the total.
        coverage = self.reference[feature_indices].sum() / self.reference.sum()
        matrix /= compute_library_totals(matrix)  # zero only where every cell is NaN
        matrix *= 1e6 * coverage
        matrix += self.pseudocount or 1
        np.log2(matrix, out=matrix)

    def describe(self) -> str:
        return f"transformed to log2(counts per million + {self.pseudocount or 1:.3g})"


class CenteredLogRatio(Transform):
    """Centered log-ratios. `reference` holds each feature's mean log-ratio.

    The default pseudocount is half the smallest positive value, and is used only if the data have zeros.
    """

    is_count_transform = normalizes_libraries = True

    def fit_transform(self, matrix: np.ndarray) -> None:
        if not self.pseudocount and (matrix == 0).any():
            self.pseudocount = float(matrix.min(where=matrix > 0, initial=np.nanmax(matrix))) / 2
        self._center_logs(matrix)
        self.reference = _compute_row_means(matrix)

    def transform(self, matrix: np.ndarray, feature_indices: np.ndarray) -> None:
        if not self.pseudocount:  # the training data had no zeros, so new zeros are treated as missing
            matrix[matrix == 0] = np.nan
        self._center_logs(matrix)
        # Absent features are assumed to have their training log-ratios.
        matrix += self.reference[feature_indices].mean() - self.reference.mean()

    def _center_logs(self, matrix: np.ndarray) -> None:
        matrix += self.pseudocount or 0
        np.log(matrix, out=matrix)
        matrix -= compute_library_totals(matrix) / np.maximum(np.count_nonzero(~np.isnan(matrix), axis=0), 1)

    def describe(self) -> str:
        suffix = f" with a pseudocount of {self.pseudocount:.3g}" if self.pseudocount else ""
        return f"transformed to centred log-ratios{suffix}"


@dataclass
class VarianceStabilizer(Transform):
    """DESeq2's variance-stabilizing transform (Anders and Huber 2010; Love et al. 2014), blind to the design.

    `reference` holds log geometric means. The dispersion trend is `asymptote + extra_poisson / mean`.
    """

    is_count_transform = normalizes_libraries = True

    asymptote: float = 0.0
    extra_poisson: float = 0.0

    def fit_transform(self, matrix: np.ndarray) -> None:
        measured = ~np.isnan(matrix).all(axis=0)
        self.reference, method = fit_size_reference(matrix[:, measured])
        size_factors = compute_size_factors(matrix, self.reference)
        means = _compute_row_means(matrix, size_factors)
        selected = select_trend_features(means)
        dispersions = estimate_dispersions(matrix[selected][:, measured], size_factors[measured])
        self.asymptote, self.extra_poisson = fit_dispersion_trend(means[selected], dispersions)
        suffix = f"+ {self.extra_poisson:.3g} / mean" if self.extra_poisson else "at every mean"
        self.details = (
            f"Size factors were {method}. The dispersion, estimated from {len(selected):,} features without regard "
            f"to the design, was {self.asymptote:.3g} {suffix}."
        )
        self._stabilize(matrix, size_factors)

    def transform(self, matrix: np.ndarray, feature_indices: np.ndarray) -> None:
        self._stabilize(matrix, compute_size_factors(matrix, self.reference[feature_indices]))

    def _stabilize(self, matrix: np.ndarray, size_factors: np.ndarray) -> None:
        """Apply the integral of 1 / SD, for variance = (1 + extra_poisson) × mean + asymptote × mean²."""
        multipliers = self.asymptote / size_factors
        for rows in iter_row_chunks(matrix):
            rows *= multipliers
            roots = np.sqrt(rows) + np.sqrt(rows + (1 + self.extra_poisson))
            rows[:] = 2 * np.log2(roots) - np.log2(4 * self.asymptote)

    def describe(self) -> str:
        return "variance-stabilised by the method of DESeq2"


# `Preprocess.transform` lists the same names, so that a params file is validated without importing NumPy.
TRANSFORMS: dict[str, type[Transform]] = {
    "none": Transform,
    "log1p": Log1p,
    "log2cpm": Log2CPM,
    "clr": CenteredLogRatio,
    "vst": VarianceStabilizer,
}


def make_transform(settings: Preprocess) -> Transform:
    """Return the unfitted transform that `settings` name."""
    return TRANSFORMS[settings.transform or "none"](settings.pseudocount)


def fit_size_reference(counts: np.ndarray) -> tuple[np.ndarray, str]:
    """Return each feature's log geometric mean (NaN if the feature is not used), and a description of the method."""
    reference = np.full(len(counts), np.nan)
    complete = (counts > 0).all(axis=1)
    if complete.sum() >= min(_MIN_COMPLETE_FEATURES, len(counts) / 10):
        reference[complete] = np.log(counts[complete]).mean(axis=1)
        return reference, f"medians of ratios over the {complete.sum():,} features present in every library"
    # DESeq2's poscounts, for sparse tables in which nearly every geometric mean is zero.
    detected = (counts > 0).any(axis=1)
    reference[detected] = np.log(np.where(counts[detected] > 0, counts[detected], 1)).sum(axis=1)
    reference[detected] /= np.count_nonzero(~np.isnan(counts[detected]), axis=1)
    reference += np.log(compute_size_factors(counts, reference)).mean()
    return reference, "medians of ratios over positive counts, since few features were present in every library"


def compute_size_factors(counts: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return each library's median ratio of positive counts to `reference`, or NaN if it has none."""
    used, factors = np.flatnonzero(~np.isnan(reference)), np.full(counts.shape[1], np.nan)
    geometric_means = np.exp(reference[used])
    for start in range(0, len(factors) if used.size else 0, _CHUNK_LIBRARIES):
        chunk = slice(start, start + _CHUNK_LIBRARIES)
        ratios = np.divide(counts[used, chunk].T, geometric_means, order="C")
        ratios[ratios == 0] = np.nan
        ratios.sort(axis=1)  # NaN sorts last; several times faster than `np.nanmedian`
        sizes, rows = np.count_nonzero(ratios > 0, axis=1), np.arange(len(ratios))
        factors[chunk] = np.sqrt(ratios[rows, (sizes - 1) // 2] * ratios[rows, sizes // 2])  # median on the log scale
    return factors


def select_trend_features(means: np.ndarray) -> np.ndarray:
    """Return 1,000 features evenly spaced in rank among the means above 5, or all nonzero ones if there are fewer."""
    expressed = np.flatnonzero(means > 5)
    if len(expressed) < _TREND_FEATURE_COUNT:
        return np.flatnonzero(means > 0)
    by_mean = expressed[np.argsort(means[expressed], kind="stable")]
    return by_mean[np.linspace(1, len(by_mean), _TREND_FEATURE_COUNT).round().astype(int) - 1]


def estimate_dispersions(counts: np.ndarray, size_factors: np.ndarray) -> np.ndarray:
    """Estimate each feature's dispersion around a single mean, by Cox–Reid adjusted maximum likelihood."""
    from scipy.special import digamma  # slow to import, and only `vst` needs it

    means = np.maximum(np.nanmean(counts / size_factors, axis=1, keepdims=True) * size_factors, 0.5)
    means[np.isnan(counts)] = np.nan
    low = np.full((len(counts), 1), np.log(_MIN_DISPERSION))
    high = np.full_like(low, np.log(max(10, counts.shape[1])))
    for _ in range(20):  # bisection on the sign of the score function
        middle = (low + high) / 2
        size = np.exp(-middle)
        terms = digamma(size) - digamma(counts + size) + np.log1p(means / size) + (counts - means) / (means + size)
        weights = means * size / (means + size)
        adjustment = np.nansum(weights**2, axis=1) / np.nansum(weights, axis=1) / 2
        increasing = (size[:, 0] ** 2 * np.nansum(terms, axis=1) + adjustment > 0)[:, None]
        low, high = np.where(increasing, middle, low), np.where(increasing, high, middle)
    return np.exp((low + high)[:, 0] / 2)


def fit_dispersion_trend(means: np.ndarray, dispersions: np.ndarray) -> tuple[float, float]:
    """Fit dispersion = asymptote + extra_poisson / mean, by gamma regression with outlier removal.

    Returns (asymptote, extra_poisson). If they are not both positive, the trend is a constant.
    """
    usable = dispersions > 100 * _MIN_DISPERSION
    design, dispersions = np.column_stack([np.ones(len(means)), 1 / means])[usable], dispersions[usable]
    coefficients = np.array([0.1, 1.0])
    for _ in range(10):
        previous, ratios = coefficients, dispersions / (design @ coefficients)
        inliers = (ratios > 1e-4) & (ratios < 15)
        for _ in range(25):  # iteratively reweighted least squares
            fitted = design[inliers] @ coefficients
            coefficients = np.linalg.lstsq(design[inliers] / fitted[:, None], dispersions[inliers] / fitted)[0]
            if (design[inliers] @ coefficients <= 0).any():
                break
        if inliers.sum() < 3 or (coefficients <= 0).any():
            break
        if np.sum(np.log(coefficients / previous) ** 2) < 1e-6:
            return float(coefficients[0]), float(coefficients[1])
    # The transform needs a positive asymptote even if no feature is overdispersed.
    return float(dispersions.mean()) if len(dispersions) else 1e-3, 0.0
