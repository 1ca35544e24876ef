"""Refit the selected model on all the data, and assess its components, members and outliers."""

from rankpick.diagnostics.final_model import refit
from rankpick.diagnostics.result import RefitResult

__all__ = ["RefitResult", "refit"]
