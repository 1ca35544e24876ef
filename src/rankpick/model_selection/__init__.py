"""Cross-validated selection of the rank and λ: splitters, the search, and the rules."""

from rankpick.model_selection.grid_search import SearchResult, search, select
from rankpick.model_selection.rules import Selection, SelectionCurve

__all__ = ["SearchResult", "Selection", "SelectionCurve", "search", "select"]
