"""Readers of data files, and the label matching that all inputs share."""

from rankpick.io.blocks import BlockDataset, get_blocks
from rankpick.io.dataset import Dataset, Regression

__all__ = ["BlockDataset", "Dataset", "Regression", "get_blocks"]
