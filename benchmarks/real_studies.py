"""Accuracy on real data: the known effects of six designed studies, and the published ranks of 22 tensors."""

from typing import NamedTuple

import numpy as np
import yaml
from common import CHECKOUT, SERIAL, fit_model, load_params, measure_cpu
from joblib import Memory
from mofa import fit_mofa

import rankpick

MIN_CAPTURED_SHARE = 0.5
_HALVING_COUNT = 100
_fit_mofa_cached = Memory(CHECKOUT / ".benchmark_cache", verbose=0).cache(fit_mofa)

# Paths are relative to the directory that `--data` names.
DESIGNED_STUDIES = {
    "flu": {
        "data": {"path": "flu/expression.csv.gz", "samples": "flu/samples.csv", "modes": ["gene", "subject", "hours"]},
        "preprocess": {"top_features": 3000, "center": True},
    },
    "suez": {
        "data": {"path": "microbiome/suez2018.csv", "layout": "samples", "modes": ["species", "Participant", "Day"]},
        "preprocess": {"transform": "clr", "center": True},
    },
    "coral": {
        "data": {
            "path": "coral/apul_lncrna_counts.csv",
            "samples": "coral/samples.csv",
            "modes": ["gene", "colony", "time"],
            "exclude": ["ACR-145-TP2", "ACR-150-TP2"],
        },
        "preprocess": {"transform": "vst", "top_features": 1500, "center": True},
    },
    "endoderm": {
        "data": {"path": "endoderm/counts.csv.gz", "samples": "endoderm/samples.csv", "modes": ["gene", "line", "day"]},
        "preprocess": {"transform": "vst", "top_features": 4000, "center": True},
    },
    "e5": {
        "data": {
            "path": "e5/genes_vst.csv.gz",
            "samples": "e5/samples.csv",
            "modes": ["gene", "colony", "time"],
            "group": "species",
        },
        "preprocess": {"top_features": 2000, "center": "group"},
    },
    "shao": {
        "data": {"path": "microbiome/shao2019_counts.csv.gz", "layout": "samples", "modes": ["taxon", "infant", "day"]},
        "preprocess": {"transform": "clr", "min_prevalence": 0.1, "center": True},
    },
}


class Effect(NamedTuple):
    """A contrast of group × time means. Without `covariate`, all subjects form one group."""

    name: str
    time_weights: list[int]
    covariate: str | None = None
    level_weights: dict[str, int] | None = None


EFFECTS = {
    "flu": [Effect("sx − asx", [-1, 1], "condition", {"sx": 1, "asx": -1})],
    "suez": [Effect("antibiotics", [-1, -1, 1, 1, 0, 0, 0, 0, 0])],
    "coral": [
        Effect("season", [-1, 1, 1, -1]),
        Effect("Mahana − Manava", [1, 0, -1, 0], "site", {"Mahana": 1, "Manava": -1}),
    ],
    "endoderm": [
        Effect("day", [-1, 0, 0, 1]),
        Effect("human − chimp", [1, 1, 1, 1], "species", {"human": 1, "chimp": -1}),
        Effect("human − chimp, change", [-1, 0, 0, 1], "species", {"human": 1, "chimp": -1}),
    ],
    "e5": [
        Effect("Mahana − Manava", [1, 1, 1, 1], "site", {"Mahana": 1, "Manava": -1}),
        Effect("season in A. pulchra", [-1, 1, 1, -1], "species", {"apul": 1}),
    ],
    "shao": [
        Effect("vaginal − Caesarean", [1, 1, 1, 0], "delivery", {"Vaginal": 1, "Caesarean": -1}),
        Effect("age", [-1, 0, 0, 1]),
    ],
}
E5_VARIANTS = {"batch_removed": {"remove": ["extraction_batch"]}, "center_true": {"center": True}}

# Each has a params file `ranks/NAME.yml` in the data directory.
PUBLISHED_RANKS = {
    "amino": 3,
    "dorrit": 4,
    "sugar": 4,
    "bread": 2,
    "tv": 3,
    "kojima_girls": 3,
    "shao2019": 3,
    "ploeg_upling": 2,
    "fujita2023": 3,
    "ecam": 2,
    "ploeg_tongue": 2,
    "ploeg_lowling": 1,
    "cornejo_tongue": 2,
    "cornejo_saliva": 2,
    "farmm": 3,
    "oslo_bike": 3,
    "usalcohol": 3,
    "dreem15": 6,
    "girls_growth": 3,
    "eem18": 3,
    "rinnan": 6,
    "coh_receptors": 5,
}
PHYSICALLY_KNOWN = ["amino", "dorrit", "eem18", "rinnan"]


def get_params(name, data_directory):
    """Return the params of a designed study or a published tensor, with absolute paths."""
    if name in DESIGNED_STUDIES:
        params, directory = DESIGNED_STUDIES[name], data_directory
    else:
        directory = data_directory / "ranks"
        params = yaml.safe_load((directory / f"{name}.yml").read_text())
        params["data"]["path"] = params["data"]["path"].rpartition("/")[2]
    paths = {key: str((directory / params["data"][key]).resolve()) for key in {"path", "samples"} & {*params["data"]}}
    return params | {"data": params["data"] | paths}


def center_features(values, dataset):
    """Mask the cells that `dataset` lacks, and subtract each feature's mean, by group under `center: group`."""
    values = np.where(np.isnan(dataset.values), np.nan, values)
    groups = np.array(dataset.groups) if dataset.preprocess.center == "group" else np.zeros(values.shape[1])
    for group in np.unique(groups):
        values[:, groups == group] -= np.nanmean(values[:, groups == group], axis=(1, 2), keepdims=True)
    return values


def get_library_matrix(dataset):
    """Return the centered observed libraries × features matrix, and the (subject, time) mask of its rows."""
    is_observed = ~np.isnan(dataset.values).all(axis=0)
    return center_features(dataset.values, dataset)[:, is_observed].T, is_observed


def get_subject_groups(dataset, effect):
    """Return the weight and the subject indices of each group in `effect`."""
    if effect.covariate is None:
        return [(1, np.arange(dataset.values.shape[1]))]
    if effect.covariate == dataset.group_name:
        levels = np.array(dataset.groups)
    else:
        levels = dataset.libraries[effect.covariate].groupby(level=0, sort=False).first().to_numpy()
    return [(weight, np.flatnonzero(levels == level)) for level, weight in effect.level_weights.items()]


def compute_contrast(values, groups, time_weights):
    return sum(weight * np.nanmean(values[:, subjects], axis=1) @ time_weights for weight, subjects in groups)


def compute_captured_share(fitted, dataset, effect):
    """Project the fitted contrast on the observed one, and divide by the observed one's noise-free squared length.

    That length is the mean inner product of its estimates from disjoint halves of the subjects.
    """
    observed, fitted = center_features(dataset.values, dataset), center_features(fitted, dataset)
    groups, rng, products = get_subject_groups(dataset, effect), np.random.default_rng(0), []
    for _ in range(_HALVING_COUNT):
        shuffled = [(weight, rng.permutation(subjects)) for weight, subjects in groups]
        halves = [[(weight, subjects[start::2]) for weight, subjects in shuffled] for start in (0, 1)]
        products.append(np.dot(*(compute_contrast(observed, half, effect.time_weights) for half in halves)))
    contrasts = [compute_contrast(values, groups, effect.time_weights) for values in (fitted, observed)]
    return float(np.dot(*contrasts) / np.nanmean(products))


def run_effects_trial(name, seed, options):
    dataset, _ = load_params(get_params(name, options.data))
    model, seconds = measure_cpu(fit_model, dataset, seed=seed)
    fits = {"rankpick": np.einsum("r,ir,jr,kr->ijk", model.weights * model.robust, *model.factors)}
    summary = {"rank": model.rank, "results": int(model.robust.sum()), "seconds": seconds}
    if options.peers:
        matrix, is_observed = get_library_matrix(dataset)
        scores, (loadings,), (is_active,), mofa_seconds = _fit_mofa_cached([matrix])
        fits["mofa"] = np.zeros(dataset.values.shape)
        fits["mofa"][:, is_observed] = loadings[:, is_active] @ scores[:, is_active].T
        summary |= {"mofa_factors": int(is_active.sum()), "mofa_seconds": mofa_seconds}
    return [
        {"effect": effect.name}
        | {method: compute_captured_share(fitted, dataset, effect) for method, fitted in fits.items()}
        | summary
        for effect in EFFECTS[name]
    ]


def summarize_effects(trials):
    for seed, rows in trials.groupby("seed"):
        found = (rows.filter(items=["rankpick", "mofa"]) >= MIN_CAPTURED_SHARE).sum()
        models = rows.drop_duplicates("case")
        yield f"Seed {seed}: of {len(rows)} effects, " + ", ".join(f"{name} finds {n}" for name, n in found.items())
        yield f"Seed {seed}: {(models['rank'] - models.results).sum()} components are not results"


def run_e5_trial(variant, seed, options):
    params = get_params("e5", options.data)
    dataset, _ = load_params(params | {"preprocess": params["preprocess"] | E5_VARIANTS[variant]})
    model = fit_model(dataset, seed=seed)
    associations = rankpick.associate(model, rankpick.load_context(dataset))
    return {
        "rank": model.rank,
        "results": int(model.robust.sum()),
        "members": int(model.members[:, model.robust].any(axis=1).sum()),
        "min_site_q": associations[associations.covariate == "site"].q.min(),
    }


def run_rank_trial(name, seed, options):
    dataset, settings = load_params(get_params(name, options.data))
    grid, seconds = measure_cpu(rankpick.search, dataset, **settings | SERIAL | {"seed": seed})
    selection = rankpick.select(grid)
    tied = " ".join(map(str, selection.tied))
    return {"published": PUBLISHED_RANKS[name], "rank": selection.rank, "tied": tied, "seconds": seconds}


def summarize_ranks(trials):
    for seed, rows in trials.groupby("seed"):
        is_close, is_known = (rows["rank"] - rows.published).abs() <= 1, rows.case.isin(PHYSICALLY_KNOWN)
        yield (
            f"Seed {seed}: within one of the published count in {is_close.sum()} of {len(rows)}, "
            f"and in {(is_close & is_known).sum()} of {is_known.sum()} that are known physically"
        )
    if trials.seed.nunique() > 1:
        is_modal = trials["rank"] == trials.groupby("case")["rank"].transform(lambda ranks: ranks.mode()[0])
        yield f"The dataset's modal rank in {is_modal.sum()} of {len(trials)} runs ({is_modal.mean():.0%})"
