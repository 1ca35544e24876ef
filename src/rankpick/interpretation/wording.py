"""Labels, effect-size scales and Methods sentences for the interpretation tables."""

import re

import numpy as np
import pandas as pd

from rankpick.context import Context, comparisons
from rankpick.context.covariates import get_course_mode, get_other_modes
from rankpick.context.permutation import MAX_PERMUTED_ROWS, PERMUTATION_COUNT
from rankpick.io.numerals import is_time_mode
from rankpick.utils.text import format_count, format_list

SIGNIFICANCE_LEVEL = 0.05
_REGULAR_NOUNS = """subject patient participant infant donor volunteer individual animal plant rat bird culture strain
site line clone gene transcript protein peptide metabolite lipid receptor cytokine marker cell compound
sample feature antigen ligand dose tissue condition treatment type region organ population cluster
module source fraction analyte visit pathway probe"""
PLURALS = {
    **{noun: f"{noun}s" for noun in _REGULAR_NOUNS.split()},
    **{"colony": "colonies", "mouse": "mice", "person": "people", "child": "children", "fish": "fish"},
    **{"taxon": "taxa", "genus": "genera", "species": "species", "otu": "OTUs", "asv": "ASVs", "lncrna": "lncRNAs"},
    "cpg": "CpGs",
}
_TIME_FORMATS = {
    **{"hour": "{} h", "hr": "{} h", "h": "{} h", "minute": "{} min", "min": "{} min", "hpi": "{} hpi"},
    **{"dpi": "{} dpi", "day": "day {}", "week": "week {}", "month": "month {}", "year": "year {}"},
}
# The conventional lower bounds of a small, a medium and a large effect.
_CORRELATION_BOUNDS, _VARIANCE_SHARE_BOUNDS = (0.1, 0.3, 0.5), (0.01, 0.06, 0.14)


def format_mode(mode: str) -> str:
    """Return a mode's name as prose, such as "cell type" for `cell_type`."""
    return mode.replace("_", " ")


def format_plural(mode: str) -> str:
    """Return the plural of a mode's name, for use after a count.

    >>> format_plural("cell_type"), format_plural("Mouse"), format_plural("emission_nm")
    ('cell types', 'mice', 'levels of emission nm')
    """
    *qualifiers, noun = format_mode(mode).split() or [mode]
    if plural := PLURALS.get(noun.lower()):
        return " ".join([*qualifiers, plural])
    return f"levels of {format_mode(mode)}"


def format_q_value(q: float) -> str:
    """Format a q-value in few digits, never rounding it up to `SIGNIFICANCE_LEVEL`.

    >>> format_q_value(0.00053), format_q_value(0.0499), format_q_value(0.61), format_q_value(0.0)
    ('0.0005', '0.049', '0.61', '1e-300')
    """
    if q < 0.01:
        return f"{max(q, 1e-300):.1g}"
    return f"{min(q, SIGNIFICANCE_LEVEL - 0.001) if q < SIGNIFICANCE_LEVEL else q:.2g}"


def format_time_label(mode: str, label: str) -> str:
    """Format a label of `mode` for a sentence, adding the mode's name or unit only where the label needs it.

    >>> [format_time_label(*pair) for pair in [("hours", "77"), ("cell_type", "CD14 Mono"), ("cell_type", "3")]]
    ['77 h', 'CD14 Mono', 'cell type 3']
    """
    words = re.findall("[a-z]+", mode.lower()) if is_time_mode(mode) else []
    if re.search(r"[^\W\d_]", label) and (words or len(label) > 1):
        return label
    units = [unit for word in words if (unit := word.removesuffix("s")) in _TIME_FORMATS]
    return _TIME_FORMATS[units[0]].format(label) if units else f"{format_mode(mode)} {label}"


def format_occasion(mode: str, label: str) -> str:
    """Format a label with its preposition: "at day 3", or "in liver"."""
    text = format_time_label(mode, label)
    return f"{'at' if is_time_mode(mode) or text != label else 'in'} {text}"


def describe_effect_size(measure: str, value: float) -> str:
    """Return "negligible", "small", "medium" or "large" for an `effect_measure` of `associate`, by Cohen's bounds.

    >>> describe_effect_size("rank-biserial r", -0.4), describe_effect_size("epsilon squared", 0.4)
    ('medium', 'large')
    """
    bounds = _VARIANCE_SHARE_BOUNDS if measure.endswith("squared") else _CORRELATION_BOUNDS
    return ("negligible", "small", "medium", "large")[np.searchsorted(bounds, abs(value), side="right")]


def describe_test_methods(context: Context, associations: pd.DataFrame, enrichment: pd.DataFrame) -> list[str]:
    """Return sentences for a Methods section, on the tests in the tables of `associate` and `enrich`."""
    return [*_describe_covariate_tests(context, associations), *_describe_enrichment_tests(context, enrichment)]


def _describe_covariate_tests(context: Context, associations: pd.DataFrame) -> list[str]:
    if associations.empty:
        return []
    dataset, covariates = context.dataset, context.covariates
    block = max(context.blocks.values(), key=lambda view: len(view.dataset.modes)).dataset
    names = {test: format_list(sorted(set(rows.variable)), max_items=20) for test, rows in associations.groupby("test")}
    unit = f"the {dataset.independent_unit or 'sample'} as the unit"
    unit += " and its replicates averaged" if dataset.replicates else ""
    sentences = [f"Each result was tested against each covariate, with {unit}."]
    titles = {
        comparisons.MANN_WHITNEY: "the two-sided Mann–Whitney test",
        comparisons.KRUSKAL_WALLIS: "the Kruskal–Wallis test",
        comparisons.SPEARMAN: "Spearman's rank correlation",
        comparisons.WITHIN_BATCHES: "a rank test",
        comparisons.WEIGHTED: "a studentised score test that weights each sample by its precision",
    }
    if used := [f"{title} ({names[test]})" for test, title in titles.items() if test in names]:
        sentences.append(f"Unshrunk sample loadings were tested with {format_list(used)}.")
    if names.keys() & {comparisons.WITHIN_TIMES, comparisons.INTERACTION}:
        sentences.append(
            "Each library was scored by regression on the component's features, after subtracting the other components."
        )
    if comparisons.WITHIN_TIMES in names:
        sentences.append(
            f"For covariates that vary within a sample ({names[comparisons.WITHIN_TIMES]}), the ranks of the scores "
            f"were compared between samples within each {format_mode(format_list(get_other_modes(block)))}."
        )
    if comparisons.INTERACTION in names:
        sentences.append(
            f"Interactions with {format_mode(get_course_mode(block))} were tested with a studentised score test "
            "on each sample's changes in score."
        )
    if removed := [name for name in covariates.removed if name in covariates.by_sample]:
        sentences.append(f"Tests of the other covariates were conditional on {format_list(removed)}.")
    sentences.append(
        f"P-values were exact or from {PERMUTATION_COUNT:,} permutations of whole units for up to {MAX_PERMUTED_ROWS} "
        "units, and otherwise from large-sample approximations."
    )
    if covariates.adjusted:
        sentences.append(f"Every test was repeated with adjustment for {format_list(covariates.adjusted)}.")
    if set("; ".join(associations.adjusted_for).split("; ")) - {"", *covariates.adjusted}:
        sentences.append(
            "Where several covariates were significant for a component, each was tested again given the others, "
            "and the adjusted result is reported."
        )
    if len(associations) > 1:
        sentences.append(f"The {len(associations):,} tests were corrected together for multiple testing.")
    return sentences


def _describe_enrichment_tests(context: Context, enrichment: pd.DataFrame) -> list[str]:
    if enrichment.empty:
        return []
    smallest, largest = context.set_sizes
    sources = [
        f"{format_count(len(sets.names), 'set')} from {sets.source}, with a background of {sets.background.sum():,}"
        for view in context.blocks.values()
        for sets in view.gene_sets
        if len(sets.names)
    ]
    sentences = [
        "The up and the down members of each result were tested separately for over-representation "
        f"(one-sided hypergeometric test) in sets of {smallest:,} to {largest:,} features, against the features "
        f"that were both modelled and annotated ({'; '.join(sources)})."
    ]
    if (strata_count := enrichment.expression_strata.max()) > 1:
        sentences.append(f"Each set's expected overlap was matched for mean level, in up to {strata_count} strata.")
    sentences.append("These tests were corrected for multiple testing within each component.")
    if enrichment.component.nunique() > 1:
        sentences.append(
            "The components' smallest q-values were then corrected across components, and served as a floor for "
            "the q-values of their sets."
        )
    if (enrichment.same_as != "").any():
        sentences.append(
            f"A set with q < {SIGNIFICANCE_LEVEL} was counted as similar to a more significant one, and not listed, "
            "if that held more than half of the members found in it."
        )
    return sentences
