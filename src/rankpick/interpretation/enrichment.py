"""Over-representation of gene sets among each result's members, against an expression-matched background."""

import numpy as np
import pandas as pd
from scipy.special import gammaln

from rankpick.context import Context
from rankpick.context.features import GeneSets
from rankpick.context.permutation import compute_q_values, divide_or_zero
from rankpick.decomposition.factors import khatri_rao
from rankpick.diagnostics import RefitResult
from rankpick.interpretation.scores import concatenate_blocks
from rankpick.interpretation.wording import SIGNIFICANCE_LEVEL
from rankpick.preprocessing.nuisance import compute_feature_means

_SIMILAR_SHARE = 0.5  # a set is similar to a stronger one that holds more than this share of its hits
_MAX_STRATA, _MIN_STRATUM_SIZE = 20, 50
_NORMAL_IQR = 1.349
_COLUMNS = {
    **{"component": int, "direction": str, "set": str, "size": int, "overlap": int, "fold": float, "p": float},
    **{"q": float, "features": str, "source": str, "same_as": str, "expected": float, "expression_strata": int},
}


def sort_members(model: RefitResult, index: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the feature indices and the loadings of the members of component `index`, strongest first."""
    loadings, members = model.factors[0][:, index], np.flatnonzero(model.members[:, index])
    members = members[np.argsort(-np.abs(loadings[members]), kind="stable")]
    return members, loadings[members]


@concatenate_blocks
def enrich(model: RefitResult, context: Context) -> pd.DataFrame:
    """Test every gene set for over-representation among the up and the down members of each result.

    Parameters
    ----------
    model : RefitResult
    context : Context
        The context of `model.dataset`.

    Returns
    -------
    DataFrame with a row per component, direction and set
        The background is the modelled features that are in any set of the same `source`. `size` counts those in the
        set, and `overlap` the members among them, which `features` lists. `expected` is the overlap of a random set
        with the same sizes in `expression_strata` strata of mean level, and `fold` is their ratio. `q` is corrected
        within the component, and is no lower than the component's best q corrected across components. `same_as`
        names the stronger set that a significant one is similar to.
    """
    ids, tables = context.dataset.labels[0], []
    rows = context.dataset.values.reshape(len(ids), -1)
    means = compute_feature_means(rows)
    spreads = np.sqrt(compute_feature_means((rows - means[:, None]) ** 2))
    for index in np.flatnonzero(model.robust).tolist():
        members, loadings = sort_members(model, index)
        # The response shifts a member's mean, so a set can be highly expressed by either measure.
        measures = means, _estimate_baselines(model, index, means)
        strata = [[_stratify_background(sets, levels, spreads) for levels in measures] for sets in context.gene_sets]
        parts = [
            _test_sets(sets, codes, selected).assign(component=index + 1, direction=direction)
            for sets, codes in zip(context.gene_sets, strata, strict=True)
            for direction, selected in (("up", members[loadings > 0]), ("down", members[loadings < 0]))
            if len(sets.names) and sets.background[selected].any()
        ]
        if parts:
            table = pd.concat(parts).sort_values(["p", "fold"], ascending=[True, False], ignore_index=True)
            tables.append(table.assign(q=compute_q_values(table.p)))
    if not tables:
        return pd.DataFrame(columns=list(_COLUMNS)).astype(_COLUMNS)
    # Corrected only within components, random sets would have a 5% chance in each of them.
    floors = compute_q_values([table.q.min() for table in tables])
    for table, floor in zip(tables, floors, strict=True):
        table["q"] = table.q.clip(lower=floor)
        table["same_as"] = _find_similar_sets(table)
        table["features"] = ["; ".join([ids[feature] for feature in hits]) for hits in table.hits]
    return pd.concat(tables, ignore_index=True)[list(_COLUMNS)].astype(_COLUMNS)


def _estimate_baselines(model: RefitResult, index: int, means: np.ndarray) -> np.ndarray:
    """Return the features' levels at the score, within its range, where they are least related to the loadings."""
    loadings = model.factors[0][:, index] * model.members[:, index] * model.feature_scales
    scores = khatri_rao(model.factors[1:])[:, index] * model.weights[index]
    slope = divide_or_zero(np.nansum(loadings * (means - np.nanmean(means))), loadings @ loadings)
    return means + loadings * np.clip(-slope, *np.quantile(scores - scores.mean(), [0.1, 0.9]))


def _stratify_background(sets: GeneSets, levels: np.ndarray, spreads: np.ndarray) -> np.ndarray:
    """Return each feature's stratum of `levels`, among the background of `sets`."""
    strata, levels = np.zeros(len(levels), int), levels[sets.background]
    # Where the features share one baseline, a level reflects only the response, and matching on it would hide that.
    robust_sd = np.ptp(np.nanquantile(levels, [0.25, 0.75])) / _NORMAL_IQR
    if robust_sd > np.nanmedian(spreads[sets.background]) / 2:
        count = np.clip(len(levels) // _MIN_STRATUM_SIZE, 1, _MAX_STRATA)
        strata[sets.background] = np.argsort(np.argsort(levels, kind="stable")) * count // len(levels)
    return strata


def _test_sets(sets: GeneSets, stratifications: list[np.ndarray], selected: np.ndarray) -> pd.DataFrame:
    """Return a row per set. `hits` lists the `selected` features that are in it, in their own order."""
    selected = selected[sets.background[selected]]
    order = np.full(len(sets.background), -1)
    order[selected] = np.arange(len(selected))
    pairs = np.flatnonzero(order[sets.features] >= 0)
    pairs = pairs[np.lexsort((order[sets.features[pairs]], sets.sets[pairs]))]
    sizes = np.bincount(sets.sets)
    overlaps = np.bincount(sets.sets[pairs], minlength=len(sizes))
    expected = np.zeros(len(sizes))
    for strata in stratifications:
        member_rates = np.bincount(strata[selected], minlength=strata.max() + 1) / np.bincount(strata[sets.background])
        expected = np.maximum(expected, np.bincount(sets.sets, member_rates[strata[sets.features]]))
    # The hypergeometric population is rescaled so that its mean overlap is the matched one.
    hit, p_values, folds = overlaps > 0, np.ones(len(sizes)), divide_or_zero(overlaps, expected)
    populations = np.rint(sizes[hit] * len(selected) / expected[hit])
    p_values[hit] = _compute_hypergeometric_tails(overlaps[hit], sizes[hit], populations, len(selected))
    hits = [part.tolist() for part in np.split(sets.features[pairs], np.cumsum(overlaps)[:-1])]
    table = pd.DataFrame({"set": sets.names, "size": sizes, "overlap": overlaps, "fold": folds, "p": p_values})
    return table.assign(source=sets.source, hits=hits, expected=expected, expression_strata=np.max(stratifications) + 1)


def _compute_hypergeometric_tails(
    overlaps: np.ndarray, sizes: np.ndarray, populations: np.ndarray, draw_count: int
) -> np.ndarray:
    """Return each set's probability of at least its overlap, without the slow import of `scipy.stats`."""

    def log_binomial(n: np.ndarray, k: np.ndarray | int) -> np.ndarray:
        return gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1)

    term_counts = np.minimum(sizes, draw_count) - overlaps + 1
    sets = np.repeat(np.arange(len(sizes)), term_counts)
    counts = np.arange(len(sets)) + (overlaps + term_counts - np.cumsum(term_counts))[sets]
    log_ways = log_binomial(sizes[sets], counts) + log_binomial((populations - sizes)[sets], draw_count - counts)
    return np.bincount(sets, np.exp(log_ways - log_binomial(populations, draw_count)[sets])).clip(max=1)


def _find_similar_sets(table: pd.DataFrame) -> list[str]:
    """Return, for each row in order of p, the stronger significant set that holds most of its hits, or ""."""
    leaders: list[tuple[str, set[int]]] = []
    same_as = [""] * len(table)
    for row in table[table.q < SIGNIFICANCE_LEVEL].itertuples():
        hits = set(row.hits)
        same_as[row.Index] = next((name for name, held in leaders if len(hits & held) > _SIMILAR_SHARE * len(hits)), "")
        if not same_as[row.Index]:
            leaders.append((row.set, hits))
    return same_as


def leading_sets(enrichment: pd.DataFrame) -> pd.DataFrame:
    """Return the significant rows of `enrich` without a `same_as`, and the number of sets `similar` to each."""
    significant = enrichment[enrichment.q < SIGNIFICANCE_LEVEL]
    leaders = significant[significant.same_as == ""].reset_index(drop=True)
    similar_counts = significant.groupby(["block", "component", "direction", "same_as"]).size()
    keys = zip(leaders.block, leaders.component, leaders.direction, leaders["set"], strict=True)
    return leaders.assign(similar=np.array([similar_counts.get(key, 0) for key in keys], int))
