"""How well the components of a model of all the data are found again in fits to disjoint samples."""

from collections.abc import Sequence

import numpy as np

from rankpick.decomposition.factors import (
    compute_congruence,
    find_degenerate_components,
    match_components,
    normalize_columns,
)
from rankpick.model_selection.splitters import Split, Splitter

type UnitFactors = list[np.ndarray]  # one factor per mode, with unit-norm columns and the samples second

# In half of the samples, noise can displace a weak component, so fits with a few more components are searched too.
MAX_EXTRA_COMPONENTS = 2


def compute_pair_congruences(
    splitter: Splitter, splits: list[Split], models: Sequence[UnitFactors | None]
) -> dict[tuple[int, int], np.ndarray]:
    """Compute the (rank, rank) congruence of each pair of splits that is compared, unless one's fit failed.

    The sample mode counts only if the splits share samples. Degenerate components look alike in any two fits, so
    their congruence is set to 0.
    """
    fits, congruences = {index: model for index, model in enumerate(models) if model}, {}
    is_valid = {index: ~find_degenerate_components(model) for index, model in fits.items()}
    for a, b in (pair for pair in splitter.get_pairs(splits) if set(pair) <= fits.keys()):
        first, second = [fits[a][0], *fits[a][2:]], [fits[b][0], *fits[b][2:]]
        if splitter.shares_samples:
            first_rows, second_rows = splitter.find_shared_rows(splits[a].train, splits[b].train)
            first.append(normalize_columns(fits[a][1][first_rows])[0])
            second.append(normalize_columns(fits[b][1][second_rows])[0])
        congruences[a, b] = compute_congruence(first, second) * np.outer(is_valid[a], is_valid[b])
    return congruences


def match_to_reference(
    splits: list[Split],
    models: Sequence[UnitFactors | None],
    pair_congruences: dict[tuple[int, int], np.ndarray],
    reference: UnitFactors,
) -> tuple[list[np.ndarray], dict[int, np.ndarray]]:
    """Find the components of `reference`, a model of all the data, in one repeat's fits, whose rank may be higher.

    Returns, for each pair of fits, the lowest of three congruences (rank,): between the two, and of each with
    `reference`. Also returns, by split, the index of its component for each of `reference`.
    """
    orders, to_reference, fits = {}, {}, {index: model for index, model in enumerate(models) if model}
    for index, model in fits.items():
        congruence = compute_congruence([reference[0], *reference[2:]], [model[0], *model[2:]])
        samples = normalize_columns(reference[1][splits[index].train])[0]
        components, orders[index] = match_components(congruence * compute_congruence([samples], [model[1]]))
        to_reference[index] = congruence[components, orders[index]]
    matches = [
        np.min([between[orders[a], orders[b]], to_reference[a], to_reference[b]], axis=0)
        for (a, b), between in pair_congruences.items()
    ]
    return matches, orders
