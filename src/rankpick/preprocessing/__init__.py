"""Transforms, feature filters and centering, as steps with fitted state."""

from rankpick.preprocessing.pipeline import Pipeline

__all__ = ["Pipeline"]
