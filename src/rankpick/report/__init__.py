"""Report tables, template facts, verdicts and result files, and the page that displays them."""

import lazy_loader

# Lazy, so that the command line can import `report.index` without a numerical library.
__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "cp_facts": ["make_report_facts"],
        "cp_results": ["cp_summary", "describe_cp_run", "write_results"],
        "cp_tables": [
            "make_association_table",
            "make_block_variance_table",
            "make_component_table",
            "make_design_effect_table",
            "make_gene_set_table",
            "make_gross_value_table",
            "make_lambda_table",
            "make_member_search_table",
            "make_outlier_library_table",
            "make_rank_table",
            "make_rule_table",
            "make_sample_table",
            "make_top_member_table",
            "make_validation_table",
            "make_validation_test_table",
        ],
        "index": ["Summary", "Verdict"],
        "page": ["Page"],
        "pls_results": [
            "describe_pls_folds",
            "describe_pls_run",
            "make_pls_accuracy_table",
            "make_pls_coefficients_table",
            "make_pls_components_table",
            "make_pls_top_coefficients_table",
            "pls_summary",
            "write_pls_results",
        ],
    },
)
