"""Choose the rank and sparsity of a CP model, or the components of a PLS model, by cross-validation."""

import lazy_loader

# Names are imported on first use, so that `rankpick --help` loads no numerical library.
__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submodules=[
        "context",
        "datasets",
        "decomposition",
        "diagnostics",
        "interpretation",
        "io",
        "model_selection",
        "plotting",
        "pls",
        "preprocessing",
        "report",
    ],
    submod_attrs={
        "cli.notebook_run": ["start_run"],
        "context": ["load_context"],
        "decomposition": ["SparseCP", "compare_models", "factor_match_score", "load_model", "read_model"],
        "diagnostics": ["refit"],
        "exceptions": ["InputError"],
        "interpretation": [
            "associate",
            "design_effects",
            "enrich",
            "leading_sets",
            "library_scores",
            "member_table",
            "sample_table",
            "summarise",
            "time_courses",
        ],
        "loading": ["load", "load_blocks", "load_regression"],
        "model_selection": ["search", "select"],
        "plotting": ["plot_component", "plot_components", "plot_lambda_selection", "plot_rank_selection"],
        "pls": ["pls_cv"],
        "report": ["cp_summary", "pls_summary", "write_pls_results", "write_results"],
        "utils.one_se": ["one_se_rule"],
    },
)
