"""Cross-validated partial least squares regression."""

from rankpick.pls.cv import PLS_RULES, PLSCrossValidation, PLSModel, pls_cv
from rankpick.pls.findings import format_q2, is_spectrum
from rankpick.pls.permutation_test import SIGNIFICANCE_LEVEL

__all__ = ["PLS_RULES", "SIGNIFICANCE_LEVEL", "PLSCrossValidation", "PLSModel", "format_q2", "is_spectrum", "pls_cv"]
