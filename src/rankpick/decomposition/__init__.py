"""Sparse CP decomposition: the estimator, projection on fixed loadings, metrics and the fitted model."""

import lazy_loader

# Lazy, so that a process that only fits does not import xarray.
__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "comparison": ["compare_models"],
        "estimator": ["ConvergenceWarning", "SparseCP"],
        "factors": ["SparseCPTensor", "factor_match_score"],
        "model": ["FittedModel"],
        "model_io": ["load_model", "read_model"],
    },
)
