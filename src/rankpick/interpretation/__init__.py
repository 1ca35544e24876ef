"""What the components of a fitted model mean: covariate tests, courses, gene sets, design effects and sentences."""

import lazy_loader

# Lazy, so that a notebook starts its run before it imports the solver.
__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "associations": ["associate"],
        "effects": ["design_effects", "find_missed_effects"],
        "enrichment": ["enrich", "leading_sets"],
        "scores": ["library_scores", "sample_table", "time_courses"],
        "summary": ["member_table", "summarise"],
        "validation": ["Validation", "get_validation_keys", "validate_model"],
        "wording": ["SIGNIFICANCE_LEVEL"],
    },
)
