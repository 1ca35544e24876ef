"""Checks of the data before the first fit."""

from collections.abc import Collection

import numpy as np

from rankpick.exceptions import InputError
from rankpick.io import Dataset
from rankpick.preprocessing.nuisance import compute_feature_means
from rankpick.utils.text import format_list

GROSS_GAP = 5  # minimum ratio of a gross value's deviation to the largest ordinary deviation
_MAX_GROSS_FRACTION = 0.02
_MIN_RELATIVE_VARIANCE = 1e-4


def require_variation(dataset: Dataset) -> None:
    """Raise InputError unless the data have two or more features, and values that vary."""
    rows = dataset.values.reshape(len(dataset.values), -1)
    if len(rows) < 2 or not (np.fmax.reduce(rows, axis=1) > np.fmin.reduce(rows, axis=1)).any():
        raise InputError(
            f"There is nothing to model: the data need two or more of '{dataset.modes[0]}', with values that vary."
        )


def require_tensor(datasets: Collection[Dataset]) -> None:
    """Raise InputError unless at least one block has three or more modes longer than 1."""
    dataset = max(datasets, key=lambda block: sum(length > 1 for length in block.values.shape))
    singletons = [f"'{mode}'" for mode, labels in zip(dataset.modes, dataset.labels, strict=True) if len(labels) == 1]
    if len(dataset.modes) - len(singletons) < 3:
        cause = f"only one {format_list(singletons)}" if singletons else "two modes"
        subject = "every block is" if len(datasets) > 1 else "these data are"
        raise InputError(
            f"With {cause}, {subject} a matrix, whose components CP cannot identify: any "
            "rotation of them fits as well. Add more, or use a matrix method such as PCA or NMF."
        )


def find_gross_cells(values: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the indices of the few values, such as a code of −999, that a wide gap separates from all others.

    Heavy tails have no such gap, and a feature on a larger scale is not flagged.
    """
    rows = values.reshape(len(values), -1)
    ordered, counts = np.sort(rows, axis=1), np.count_nonzero(~np.isnan(rows), axis=1)

    def get_quantile(level: float) -> np.ndarray:
        indices = np.rint(level * np.maximum(counts - 1, 0)).astype(int)
        return np.take_along_axis(ordered, indices[:, None], axis=1)

    medians, spans = get_quantile(0.5), get_quantile(0.8) - get_quantile(0.2)
    deviations = np.nan_to_num(np.abs(rows - medians, out=ordered), copy=False)
    max_count = min(int(_MAX_GROSS_FRACTION * counts.sum()) + 1, deviations.size - 1)
    largest = np.sort(np.partition(deviations, -max_count - 1, axis=None)[-max_count - 1 :])
    (gaps,) = np.nonzero(largest[1:] > GROSS_GAP * largest[:-1])
    is_mostly_constant = np.count_nonzero(deviations) < 5 * max_count  # gaps then occur by chance
    threshold = np.inf if is_mostly_constant or not len(gaps) else largest[gaps[0]]
    is_gross = (deviations > threshold) & (deviations > 2 * GROSS_GAP * spans)
    return np.nonzero(is_gross.reshape(values.shape))


def is_mostly_offset(values: np.ndarray) -> bool:
    """Whether the feature means are so large that an uncentered fit would lose the variation to rounding."""
    rows = values.reshape(len(values), -1)
    means = compute_feature_means(rows)
    variance = np.nansum(compute_feature_means((rows - means[:, None]) ** 2))
    return bool(variance < _MIN_RELATIVE_VARIANCE * np.nansum(means**2))
