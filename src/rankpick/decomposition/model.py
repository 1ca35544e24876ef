"""The fitted CP model: a small value that refers to neither the data nor the search."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from html import escape
from itertools import compress
from typing import Any, Self, cast

import numpy as np
import pandas as pd

from rankpick.config.data import format_label
from rankpick.decomposition.blocks import DataBlock
from rankpick.decomposition.factors import khatri_rao
from rankpick.decomposition.nuisance import FittedNuisance
from rankpick.decomposition.projection import SampleProjector
from rankpick.decomposition.scoring import compare_residuals, mask_unmeasured_scores, score_samples
from rankpick.exceptions import InputError
from rankpick.io import Dataset
from rankpick.io.dataset import FittedPipeline
from rankpick.io.labels import LabelMatcher, find_name
from rankpick.loading import read_new_samples
from rankpick.preprocessing import Pipeline
from rankpick.preprocessing.new_samples import Alignment
from rankpick.utils.text import format_quoted


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class FittedModel:
    """A labelled CP model with the status and the members of each component.

    Components lie along the last axis of every array: the results first, and each kind by decreasing `explained`.

    Attributes
    ----------
    modes : tuple of str
        The name of each mode. The features are mode 0.
    labels : tuple of tuple of str
        The labels of each mode.
    sample_axis : int
        The index of the sample mode.
    weights : ndarray of shape (rank,)
        Least-squares weights, which the penalties do not shrink.
    factors : list of ndarray of shape (n_labels, rank)
        A matrix for each mode, with columns of unit norm.
    lam : float
        The sparsity penalty λ.
    explained : ndarray of shape (rank,)
        Each component's share of the sum of squares.
    status : ndarray of str of shape (rank,)
        A key of `rankpick.diagnostics.STATUS_DESCRIPTIONS`.
    reproducibility : ndarray of shape (rank,)
        The median congruence between fits to disjoint sets of samples.
    members : ndarray of bool of shape (n_features, rank)
        The features that belong to each component, at the false discovery rate `fdr`.
    frequency, median, low, high : ndarray of shape (n_features, rank)
        Over the fits to subsets of the samples: the share in which a loading is not zero, its median, and its 2.5%
        and 97.5% quantiles.
    noise_sd : float
        The residual standard deviation of the fit at λ = 0.
    pipeline : FittedPipeline or None
        The fitted state of the transform and the filters.
    nuisance : FittedNuisance or None
        The fixed effects, the feature scales and the within-subject correlation. None in format version 1.
    evidence : ndarray of str of shape (rank,)
        What makes each component a result: "replication", "design", "replication, design" or "".
    has_time_profile : ndarray of bool of shape (rank,)
        False where the time loadings are consistent with chance.
    sample_scores, sample_score_variances : ndarray of shape (n_samples, rank)
        Each sample's unshrunk loadings in the units of `weights`, as `transform` gives them, and their variances.
        NaN where a sample has none.
    sample_residual_rms : ndarray of shape (n_samples,)
        Each training sample's residual RMS, with which `transform` compares new samples.
    block_models : dict of str to FittedModel
        For several data types, each block's own model, with the same components. See `blocks`.
    block_weight : float
        In a block's model, what its adjusted values were multiplied by in the joint fit.
    presence_p : ndarray of shape (rank,)
        In a block's model, the p-value of each component's presence in that block. Otherwise NaN.
    """

    modes: tuple[str, ...]
    labels: tuple[tuple[str, ...], ...]
    sample_axis: int
    weights: np.ndarray
    factors: list[np.ndarray]
    lam: float
    explained: np.ndarray
    status: np.ndarray
    reproducibility: np.ndarray
    members: np.ndarray
    frequency: np.ndarray
    median: np.ndarray
    low: np.ndarray
    high: np.ndarray
    noise_sd: float
    pipeline: FittedPipeline | None
    nuisance: FittedNuisance | None = None
    evidence: np.ndarray
    has_time_profile: np.ndarray
    sample_scores: np.ndarray
    sample_score_variances: np.ndarray
    sample_residual_rms: np.ndarray
    block_models: Mapping[str, FittedModel] = field(default_factory=dict)
    block_weight: float = 1.0
    presence_p: np.ndarray | float = np.nan

    def __repr__(self) -> str:
        shape = " × ".join(f"{len(labels)} {mode}" for mode, labels in zip(self.modes, self.labels, strict=True))
        return f"<{type(self).__name__}: {shape}, rank={self.rank}, lam={self.lam:g}, results={self.robust.sum()}>"

    def _repr_html_(self) -> str:
        columns = ["component", "status", "evidence", "variation_explained", "n_features", "reproducibility"]
        table = self.component_table[columns].to_html(index=False, float_format="{:.2f}".format)
        return f"<p><code>{escape(repr(self))}</code></p>{table}"

    @property
    def has_blocks(self) -> bool:
        """Whether the model was fitted to named blocks."""
        return bool(self.block_models)

    @property
    def blocks(self) -> dict[str, Self]:
        """The one-tensor model of each block. Without blocks, `{"": self}`."""
        return cast(dict[str, Self], dict(self.block_models)) or {"": self}

    @property
    def block_variance(self) -> pd.DataFrame:
        """A row for each component and block, with the columns of block_variance.csv."""
        tables = [
            pd.DataFrame(
                {
                    "component": self._component_index,
                    "block": name,
                    "variance_explained": view.explained,
                    "present": view.status != "absent",
                    "p": view.presence_p,
                    "n_features": view.members.sum(axis=0),
                }
            )
            for name, view in self.blocks.items()
        ]
        return pd.concat(tables).sort_values("component", kind="stable", ignore_index=True)

    @property
    def _component_index(self) -> pd.Index:
        return pd.RangeIndex(1, self.rank + 1, name="component")

    @property
    def _non_sample_axes(self) -> list[int]:
        return [axis for axis in range(len(self.modes)) if axis != self.sample_axis]

    @property
    def subject_correlation(self) -> float:
        """The within-subject correlation ρ of the residuals."""
        return 0.0 if self.nuisance is None else self.nuisance.correlation

    @property
    def feature_scales(self) -> np.ndarray:
        """What each feature was divided by before the fit, of shape (n_features,)."""
        return np.ones(len(self.labels[0])) if self.nuisance is None else self.nuisance.scales

    @property
    def rank(self) -> int:
        """The number of components."""
        return len(self.weights)

    @property
    def robust(self) -> np.ndarray:
        """A mask of shape (rank,) of the components that are results."""
        return self.status == "result"

    @property
    def mean_profile(self) -> np.ndarray:
        """A mask of shape (rank,) of the components that restate the feature means."""
        return self.status == "mean_profile"

    @property
    def recommended(self) -> bool:
        """Whether at least one component is a result."""
        return bool(self.robust.any())

    @property
    def cp(self) -> tuple[np.ndarray, list[np.ndarray]]:
        """`(weights, factors)`, as TensorLy and TLViz take them."""
        return self.weights, self.factors

    @property
    def loadings(self) -> dict[str, pd.DataFrame]:
        """For each mode, a table of labels × components. Components are numbered from 1.

        With blocks, every mode but the samples is indexed by block and label.
        """
        indexes = [pd.Index(labels, name=mode) for mode, labels in zip(self.modes, self.labels, strict=True)]
        for position, axis in enumerate(self._non_sample_axes if self.has_blocks else []):
            names = [
                name
                for name, view in self.blocks.items()
                for view_axis in view._non_sample_axes[position : position + 1]
                for _ in view.labels[view_axis]
            ]
            indexes[axis] = pd.MultiIndex.from_arrays([names, self.labels[axis]], names=["block", self.modes[axis]])
        return {
            mode: pd.DataFrame(factor, index, self._component_index)
            for mode, index, factor in zip(self.modes, indexes, self.factors, strict=True)
        }

    @property
    def component_table(self) -> pd.DataFrame:
        """A row for each component, with the columns of components.csv."""
        return pd.DataFrame(
            {
                "component": self._component_index,
                "weight": self.weights,
                "variation_explained": self.explained,
                "n_features": self.members.sum(axis=0),
                "n_nonzero": np.count_nonzero(self.factors[0], axis=0),
                "reproducibility": self.reproducibility,
                "robust": self.robust,
                "mean_profile": self.mean_profile,
                "status": self.status,
                "evidence": self.evidence,
                "has_time_profile": self.has_time_profile,
            }
        )

    @property
    def feature_statistics(self) -> dict[str, np.ndarray]:
        """The arrays of shape (n_features, rank), by their column names in membership.csv."""
        return {
            "frequency": self.frequency,
            "member": self.members,
            "median_loading": self.median,
            "interval_low": self.low,
            "interval_high": self.high,
        }

    def transform(self, source: Any = None, **keys: Any) -> pd.DataFrame:
        """Score new samples from their raw data, with the model's own preprocessing.

        Features and times are matched by label. A sample's scores do not depend on the other samples, unless they
        share a batch or group that the training data lacked, whose effect is then estimated from them.

        Parameters
        ----------
        source, **keys
            As for `rankpick.load`, without `preprocess`. `modes`, `feature_mode`, `absent`, `bin`, `aggregate`,
            `min_cells` and `missing_values` default to those of the training data. For a model with blocks, `source`
            maps the names of one or more blocks to their sources, and `keys` apply to all of them.

        Returns
        -------
        DataFrame of shape (n_samples, rank)
            Unshrunk loadings on the scale of `sample_scores`, NaN where a sample's data do not determine one. `attrs`
            holds `misfit` (by sample: its residual RMS over the median training sample's), `unusual_samples`,
            `absent_features`, `absent_feature_count` and `ignored_labels` (by mode: times that the model lacks).
            With blocks, `misfit` is the largest over them, and features and modes are written as "block/label".

        Raises
        ------
        InputError
            If the data have fewer than half of the model's features or none of its times, or the model was stored in
            format version 1.
        """
        return self.score_alignments(self.align_samples(source, **keys))

    def align_samples(self, source: Any = None, **keys: Any) -> dict[str, Alignment]:
        """Read raw data as `transform` does. Returns them by block, transformed and arranged on the model's axes."""
        if not self.has_blocks:
            return {"": self._align_tensor(source, keys)}
        if not (isinstance(source, Mapping) and source and source.keys() <= self.blocks.keys()):
            raise InputError(f"The model has blocks. Give a dict from any of {format_quoted(self.blocks)} to its data.")
        return {name: view._align_tensor(source[name], keys) for name, view in self.blocks.items() if name in source}

    def _align_tensor(self, source: Any, keys: Mapping[str, Any]) -> Alignment:
        if not isinstance(self.pipeline, Pipeline) or self.nuisance is None:
            raise InputError(
                "This model lacks the fitted preprocessing (transform, fixed effects and scales) that scoring needs, "
                "as does every model.nc of format version 1. Rerun its params file with this release to store it."
            )
        if isinstance(source, Dataset) or "preprocess" in keys:
            raise InputError(
                "The model applies its own preprocessing. Give the raw data as `load` takes them, without "
                "`preprocess`, and not a loaded Dataset."
            )
        return read_new_samples(source, keys, self.pipeline, self.modes, self.labels, self.sample_axis)

    def adjust_dataset(self, dataset: Dataset) -> tuple[DataBlock, list[np.ndarray]]:
        """Subtract the fixed effects from an aligned dataset. Returns it and the factors, with samples on axis 1."""
        if self.nuisance is None:
            raise InputError("This model lacks the fixed effects that scoring needs. Rerun its params file.")
        for axis in self._non_sample_axes:
            if dataset.labels[axis : axis + 1] != (self.labels[axis],):
                raise InputError(f"The dataset's {self.modes[axis]} labels differ from the model's. Use `transform`.")
        factors = list(self.factors)
        factors.insert(1, factors.pop(self.sample_axis))
        return self.nuisance.adjust_dataset(dataset), factors

    def score_alignments(self, alignments: Mapping[str, Alignment]) -> pd.DataFrame:
        """Compute the table of `transform` from the result of `align_samples`."""
        samples: list[str] = []
        ignored_labels: dict[str, list[str]] = {}
        parts, misfits, outliers, absent_features = {}, [], set(), []
        for name, alignment in alignments.items():
            view, prefix = self.blocks[name], name and f"{name}/"
            labels = alignment.dataset.labels[view.sample_axis]
            samples += compress(labels, LabelMatcher(samples).find(labels, name) < 0)
            rows = LabelMatcher(samples).find(labels, name)
            block, factors = view.adjust_dataset(alignment.dataset)
            result, parts[name] = score_samples([block], factors), (block, factors, rows)
            ratios, is_unusual = compare_residuals(result.residual_rms, view.sample_residual_rms)
            misfits.append(pd.Series(ratios, rows))
            outliers.update(rows[is_unusual].tolist())
            absent_features += [prefix + feature for feature in alignment.absent_features]
            ignored_labels |= {prefix + mode: ignored for mode, ignored in alignment.ignored_labels.items()}
        scores = self._score_jointly(parts) if self.has_blocks else result.scores
        index = pd.Index(samples, name=self.modes[self.sample_axis])
        table = pd.DataFrame(scores, index, self._component_index)
        # Plain containers, because pandas compares `attrs` with == when it concatenates.
        table.attrs = {
            "misfit": dict(zip(samples, pd.concat(misfits).groupby(level=0).max().tolist(), strict=True)),
            "unusual_samples": [samples[row] for row in sorted(outliers)],
            "absent_features": absent_features,
            "absent_feature_count": len(absent_features),
            "ignored_labels": ignored_labels,
        }
        return table

    def _score_jointly(self, parts: Mapping[str, tuple[DataBlock, list[np.ndarray], np.ndarray]]) -> np.ndarray:
        """Score samples from several blocks, each given as its adjusted data, its factors and its sample rows."""
        feature_counts = [len(view.labels[0]) for view in self.blocks.values()]
        loadings = dict(zip(self.blocks, np.split(self.factors[0], np.cumsum(feature_counts)[:-1]), strict=True))
        blocks, profiles = [], np.empty((0, self.rank))
        for name, (block, factors, rows) in parts.items():
            profile = khatri_rao([np.ones((1, self.rank)), *factors[2:]])
            values = block.values.reshape(*block.values.shape[:2], -1) * self.blocks[name].block_weight
            blocks.append(DataBlock(values, [rows, len(profiles) + np.arange(len(profile))], block.precision))
            profiles = np.vstack([profiles, profile])
        features = np.vstack([loadings[name] for name in parts])
        scores = SampleProjector(blocks).project([features, self.factors[1], profiles])[0]
        return mask_unmeasured_scores(scores, blocks, np.array([(loadings[name] ** 2).sum(axis=0) for name in parts]))

    def annotate_anndata(
        self, adata: Any, scores: pd.DataFrame | None = None, *, sample_key: str | None = None, key: str = "rankpick"
    ) -> None:
        """Write scores and loadings into an AnnData, matched by label. Unmatched rows are NaN, or false.

        Parameters
        ----------
        adata : AnnData of shape (n_obs, n_vars)
            Gains `obsm["X_rankpick"]` (the scores of each row's sample), `varm["rankpick_loadings"]`,
            `varm["rankpick_members"]`, and in `uns["rankpick"]` the component table and the other modes' loadings.
        scores : DataFrame of shape (n_samples, rank), optional
            From `transform`. By default the training samples' `sample_scores`.
        sample_key : str, optional
            The column of `adata.obs` that names each row's sample. By default the column named as the sample mode,
            or else `obs_names`. A model with replicates also reads the column that `replicate` named.
        key : str
            Replaces "rankpick" in the names above.
        """
        if self.has_blocks:
            raise InputError("An AnnData holds one data type. Use `model.blocks[name].annotate_anndata`.")
        sample_mode, columns = self.modes[self.sample_axis], list(adata.obs.columns)
        if scores is None:
            scores = pd.DataFrame(self.sample_scores, list(self.labels[self.sample_axis]))
        matches = find_name(sample_key or sample_mode, columns)
        if sample_key and not matches:
            raise InputError(f"sample_key: `adata.obs` has no column '{sample_key}', only {format_quoted(columns)}.")
        samples = list(map(format_label, adata.obs[columns[matches[0]]] if matches else adata.obs_names))
        if (replicate := getattr(self.pipeline, "replicate", None)) and (matches := find_name(replicate, columns)):
            replicates = map(format_label, adata.obs[columns[matches[0]]])
            entries = list(map("{} ({})".format, samples, replicates, strict=True))
            samples = np.where(LabelMatcher(scores.index).find(entries) < 0, samples, entries).tolist()
        sample_rows = _match_labels(scores.index, samples, sample_mode)
        feature_rows = _match_labels(self.labels[0], adata.var_names, self.modes[0])
        adata.obsm[f"X_{key}"] = np.where(sample_rows[:, None] < 0, np.nan, scores.to_numpy()[sample_rows])
        adata.varm[f"{key}_loadings"] = np.where(feature_rows[:, None] < 0, np.nan, self.factors[0][feature_rows])
        adata.varm[f"{key}_members"] = (feature_rows[:, None] >= 0) & self.members[feature_rows]
        adata.uns[key] = {"components": self.component_table} | {
            f"{mode}_loadings": table.rename(columns=str)
            for mode, table in self.loadings.items()
            if mode not in (self.modes[0], sample_mode)
        }


def _match_labels(model_labels: Any, queries: Any, mode: str) -> np.ndarray:
    """Return the index of each of an AnnData's labels in `model_labels`, or -1. At least one must match."""
    queries = list(map(format_label, queries))
    indices = LabelMatcher(model_labels).find(queries)
    if (indices < 0).all():
        raise InputError(
            f"No {mode} of the AnnData is in the model. It has {format_quoted(dict.fromkeys(queries), 3)}, and the "
            f"model has {format_quoted(model_labels, 3)}."
        )
    return indices
