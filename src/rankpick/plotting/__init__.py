"""Figures of a search and of a fitted model. Each function returns a matplotlib figure or axes.

A `model` is the result of `refit`, and a `selection` that of `select`.
"""

import lazy_loader

# Lazy, so that a PLS run does not import the CP solver.
__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "component": ["plot_component"],
        "model": [
            "plot_component_reproducibility",
            "plot_components",
            "plot_convergence",
            "plot_library_misfit",
            "plot_outlying_samples",
            "plot_sample_diagnostics",
        ],
        "pls": ["plot_pls_coefficients", "plot_pls_predictions", "plot_pls_selection"],
        "search": [
            "plot_error_rules",
            "plot_grid_heatmap",
            "plot_lambda_selection",
            "plot_penalty_effects",
            "plot_rank_selection",
            "plot_reproducibility_by_rank",
            "plot_selection_overview",
        ],
    },
)
