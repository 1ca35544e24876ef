"""Covariates, annotation and gene sets of a dataset, read and validated before any fit."""

from rankpick.context.context import Context, load_context
from rankpick.context.covariates import Covariates

__all__ = ["Context", "Covariates", "load_context"]
