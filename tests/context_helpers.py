"""Datasets with known models, so that tests of contexts and of interpretation need no fit."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd

from rankpick import load

ARM = np.array(["control", "treated"] * 6)


def make_dataset(times=(0, 3, 7), values=None, preprocess=None, time="day", **keys):
    values = np.ones((60, 12, len(times))) if values is None else values
    labels = [[f"g{n}" for n in range(len(values))], [f"S{n:02}" for n in range(values.shape[1])], list(times)]
    return load(values, modes=["gene", "subject", time], labels=labels, preprocess=preprocess, **keys)


def add_covariates(dataset, **columns):
    """Each column has a value for every entry of the sample mode, or for every library."""
    library_count = dataset.values[0].size
    texts = {
        name: np.repeat([None if cell is None else str(cell) for cell in column], library_count // len(column))
        for name, column in columns.items()
    }
    return replace(dataset, covariates=pd.DataFrame(texts))


def set_preprocess(dataset, **keys):
    return replace(dataset, preprocess=dataset.preprocess.model_copy(update=keys))


def make_model(dataset, factors, values=None):
    """Return the attributes of a `RefitResult` that interpretation reads."""
    rank = factors[0].shape[1]
    model = SimpleNamespace(
        main_blocks=[""] * rank,
        subject_correlation=0.0,
        evidence=["replication"] * rank,
        dataset=dataset,
        values=dataset.values if values is None else values,
        rank=rank,
        weights=np.ones(rank),
        factors=factors,
        sample_axis=dataset.sample_axis,
        loadings={
            mode: pd.DataFrame(factor, labels, range(1, rank + 1))
            for mode, labels, factor in zip(dataset.modes, dataset.labels, factors, strict=True)
        },
        members=factors[0] != 0,
        robust=np.ones(rank, bool),
        has_time_profile=np.ones(rank, bool),
        feature_scales=np.ones(len(dataset.values)),
        sample_scores=factors[dataset.sample_axis],
        sample_score_variances=np.ones_like(factors[dataset.sample_axis]),
    )
    model.blocks = {"": model}
    return model


def make_study(subjects, times=(0, 1, 2), genes=None, noise=0.0, covariates=None, labels=(0, 3, 7), **keys):
    """Return a dataset and its model, from the loadings of one component or several."""
    genes = np.r_[np.linspace(2, 1, 15), -np.ones(10), np.zeros(35)] if genes is None else genes
    factors = [np.asarray(factor, float).reshape(len(factor), -1) for factor in (genes, subjects, times)]
    values = np.einsum("gr,sr,tr->gst", *factors)
    values += np.random.default_rng(0).normal(0, noise, values.shape)
    dataset = make_dataset(values=values, times=labels, **keys)
    dataset = add_covariates(dataset, **covariates) if covariates else dataset
    return dataset, make_model(dataset, factors)
