"""Conversion between labels and integer codes."""

from collections.abc import Hashable, Iterable

import numpy as np


def make_numbered_labels(prefix: str, count: int) -> tuple[str, ...]:
    """Return the labels `prefix`1 to `prefix``count`."""
    return tuple(f"{prefix}{number}" for number in range(1, count + 1))


def encode_labels(labels: Iterable[Hashable]) -> np.ndarray:
    """Return a zero-based integer code for each label, in order of first appearance."""
    codes: dict[Hashable, int] = {}
    return np.array([codes.setdefault(label, len(codes)) for label in labels])


def find_connected_components(first: Iterable[Hashable], second: Iterable[Hashable]) -> np.ndarray:
    """Return a zero-based component code per index. Indices are connected if they share a label in either list.

    >>> find_connected_components("aabbc", "xyyzw").tolist()
    [0, 0, 0, 0, 1]
    """
    encodings = encode_labels(first), encode_labels(second)
    roots = np.arange(len(encodings[0]))
    while True:
        previous_roots = roots
        for codes in encodings:
            minimum_roots = np.full(len(codes), len(codes))
            np.minimum.at(minimum_roots, codes, roots)
            roots = minimum_roots[codes]
        roots = roots[roots]
        if np.array_equal(previous_roots, roots):
            return encode_labels(roots.tolist())
