"""Data laid out for the solver: each block's observed columns, scaled to a weighted mean square of 1."""

from functools import cached_property
from itertools import accumulate, pairwise
from math import prod

import numpy as np
from scipy.linalg.lapack import dpstrf

from rankpick.decomposition.blocks import (
    DataBlock,
    Precision,
    TensorOrBlocks,
    WeightedMatrix,
    compute_factor_lengths,
    to_blocks,
)
from rankpick.decomposition.kernels import ColumnLayout, PrecisionTerms, RowGroups, TiledData, pack_tiles
from rankpick.exceptions import InputError

_MAX_TILE_WIDTH = 256
_CACHE_LINE_BYTES = 64


def _allocate_aligned(shape: tuple[int, ...], dtype: type) -> np.ndarray:
    """Return zeros that start on a cache line, since a load that spans two lines costs double."""
    size = prod(shape) * np.dtype(dtype).itemsize
    buffer = np.zeros(size + _CACHE_LINE_BYTES, np.uint8)
    start = -buffer.ctypes.data % _CACHE_LINE_BYTES
    return buffer[start : start + size].view(dtype).reshape(shape)


class UnfoldedBlock:
    """A block as the long mode by its observed columns. `rows` (columns, short modes) indexes the short factors."""

    def __init__(self, block: DataBlock, order: list[int], inner_mode: int, offsets: np.ndarray) -> None:
        axes = [*(mode for index, mode in enumerate(order[1:]) if index != inner_mode), order[1 + inner_mode]]
        shape = [block.values.shape[mode] for mode in order[1:]]
        matrix = block.values.transpose(order[0], *axes).reshape(block.values.shape[order[0]], -1)
        # The index of each column in C order of the short modes, which is the library index if the long mode is 0.
        columns = np.arange(prod(shape)).reshape(shape).transpose([order.index(mode) - 1 for mode in axes]).ravel()
        precision = block.precision.take(columns) if order[0] == 0 else Precision(observed=columns >= 0)
        missing = np.isnan(matrix)
        precision = precision.restrict(~missing.all(axis=0))
        kept = precision.observed
        if not precision.is_diagonal:  # drop the libraries that their own fixed effect or subject level absorbs
            shrinkage, basis = precision.complement
            kept = kept & (shrinkage[precision.subjects] + np.einsum("kc,kc->c", basis, basis) < 1 - 1e-9)
        if not kept.all():
            matrix, missing = matrix.compress(kept, axis=1), missing.compress(kept, axis=1)
            columns, precision = columns[kept], precision.take(np.flatnonzero(kept))
        if not matrix.size or np.isinf(matrix).any():
            raise InputError(
                "The tensor needs observed cells beyond those that the fixed effects absorb, and none infinite. "
                "Mark missing cells with NaN."
            )
        indices, entries = [np.arange(len(block.values)), *block.indices], np.unravel_index(columns, shape)
        self.rows = np.column_stack([indices[mode][entry] for mode, entry in zip(order[1:], entries, strict=True)])
        self.rows = self.rows + offsets[:-1]
        self.penalty_weight = block.penalty_weight
        self.precision, self.data = precision, WeightedMatrix(matrix, precision)
        self.observed_count = matrix.size - int(np.count_nonzero(missing))
        self.missing_mask = missing if self.observed_count < matrix.size else None
        # Forming the Gram matrix costs about as much as (columns / rank) iterations.
        min_row_count = matrix.shape[1] * min(max(matrix.shape[1] / 256, 1.5), 4)
        self.is_compressible = self.missing_mask is None and len(matrix) > min_row_count

    @cached_property
    def gram_root(self) -> np.ndarray:
        """A few rows with the Gram matrix of XW, which is all that an unconstrained long mode depends on."""
        upper, pivots, rank, _ = dpstrf(self.data.weighted.T @ self.data.weighted)
        root = np.zeros((max(rank, 1), len(upper)))
        root[:rank, pivots - 1] = np.triu(upper[:rank])
        return root

    def compute_imputation_term(self, prediction: np.ndarray) -> np.ndarray:
        """Return the change in XW when the missing cells take their conditional mean given `prediction`, not 0."""
        return self.precision.apply(prediction) - self.data.precision.apply(prediction) * self.data.has_data[:, None]


def _make_layout(blocks: list[UnfoldedBlock], offsets: np.ndarray, inner_mode: int) -> ColumnLayout:
    segments = []
    for index, block in enumerate(blocks):
        continues = (block.rows[1:] - block.rows[:-1] == (np.arange(len(offsets) - 1) == inner_mode)).all(axis=1)
        bounds = np.flatnonzero(np.concatenate([[True], ~continues, [True]]))
        starts = bounds[:-1]
        segments.append(np.column_stack([np.full(len(starts), index), starts, bounds[1:] - starts, block.rows[starts]]))
    # Unsigned indices spare the kernels a test for negative ones, which prevents vectorization.
    table = np.concatenate(segments).astype(np.uint64, order="C")
    block_has_row = np.zeros((len(blocks), offsets[-1]), dtype=bool)
    for has_row, block in zip(block_has_row, blocks, strict=True):
        has_row[block.rows] = True
    return ColumnLayout(offsets, inner_mode, table, len(blocks), max(len(b.rows) for b in blocks), block_has_row)


def _make_row_groups(blocks: list[UnfoldedBlock], offsets: np.ndarray) -> RowGroups:
    mode_offsets = [0]
    rows: list[list[int]] = []
    columns: list[np.ndarray] = []
    for mode in range(len(offsets) - 1):
        columns_by_row = []
        for block in blocks:
            ordered = block.rows[np.argsort(block.rows[:, mode], kind="stable")]
            bounds = np.searchsorted(ordered[:, mode], np.arange(offsets[mode], offsets[mode + 1] + 1)).tolist()
            ordered[:, mode] = 0
            columns_by_row.append([ordered[start:stop] for start, stop in pairwise(bounds)])
        groups: dict[tuple[bytes, ...], list[int]] = {}
        for row, row_columns in enumerate(zip(*columns_by_row, strict=True), offsets[mode]):
            group = groups.setdefault(tuple(map(np.ndarray.tobytes, row_columns)), [])
            columns += [] if group else row_columns
            group.append(row)
        rows += groups.values()
        mode_offsets.append(len(rows))
    row_offsets, column_offsets = (np.array([0, *accumulate(map(len, parts))]) for parts in (rows, columns))
    flat_rows, flat_columns = (np.concatenate(parts).astype(np.uint64, order="C") for parts in (rows, columns))
    return RowGroups(np.array(mode_offsets), row_offsets, flat_rows, column_offsets, flat_columns)


def _make_precision_terms(blocks: list[UnfoldedBlock], column_count: int) -> PrecisionTerms:
    """Pad the blocks' terms to one shape. Padding columns belong to an extra subject with no shrinkage."""
    terms = {index: block.precision.complement for index, block in enumerate(blocks) if not block.precision.is_diagonal}
    subject_count = max((len(shrinkage) + 1 for shrinkage, _ in terms.values()), default=0)
    effect_count = max((max(len(basis), 1) for _, basis in terms.values()), default=0)
    padded = PrecisionTerms(
        np.full((len(blocks), column_count), max(subject_count - 1, 0), dtype=np.uint64),
        np.zeros((len(blocks), subject_count)),
        np.zeros((len(blocks), effect_count, column_count)),
    )
    for index, (shrinkage, basis) in terms.items():
        padded.subjects[index, : basis.shape[1]] = blocks[index].precision.subjects
        padded.shrinkage[index, : len(shrinkage)] = shrinkage
        padded.basis[index, : len(basis), : basis.shape[1]] = basis
    return padded


class PreparedData:
    """A tensor or blocks in the solver's layout, which any number of fits can share.

    `shape` is the row count of each factor. `degrees_of_freedom` is `observed_count` less what W projects out.
    """

    def __init__(self, data: TensorOrBlocks) -> None:
        blocks = to_blocks(data)
        self.shape = compute_factor_lengths(blocks)
        first = blocks[0]
        # W and the blocks' own rows couple the other modes, which leaves only the features separable.
        is_plain = (
            len(blocks) == 1
            and first.penalty_weight == 1
            and first.precision.is_diagonal
            and first.precision.observed.all()
            and all(np.array_equal(rows, np.arange(len(rows))) for rows in first.indices)
        )
        long_mode = self.shape.index(max(self.shape)) if is_plain else 0
        self.order = [long_mode, *(mode for mode in range(len(self.shape)) if mode != long_mode)]
        self.short_shape = tuple(self.shape[mode] for mode in self.order[1:])
        offsets, inner_mode = np.array([0, *accumulate(self.short_shape)]), int(np.argmax(self.short_shape))
        self.blocks = [UnfoldedBlock(block, self.order, inner_mode, offsets) for block in blocks]
        self.layout = _make_layout(self.blocks, offsets, inner_mode)
        self.row_groups = _make_row_groups(self.blocks, offsets)
        self.precision_terms = _make_precision_terms(self.blocks, self.layout.column_count)
        self.row_has_data = self.layout.block_has_row.any(axis=0)
        self.cell_count = sum(block.values.size for block in blocks)
        self.observed_count = sum(block.observed_count for block in self.blocks)
        self.degrees_of_freedom = max(
            sum(int((block.data.precision.degrees_of_freedom * block.data.has_data).sum()) for block in self.blocks), 1
        )
        total = sum(float(block.data.squares.sum()) for block in self.blocks)
        if not np.isfinite(total):
            raise InputError("The tensor's sum of squares is infinite. Rescale the values.")
        self.unit = float(np.sqrt(max(total, 0) / self.degrees_of_freedom)) or 1.0
        self.sum_of_squares = total / self.unit**2
        self._tiled: dict[tuple[bool, type], TiledData] = {}

    def get_tiled(self, compress: bool, dtype: type) -> TiledData:
        """Return the cached tiles, with missing cells imputed under a model of zero."""
        if (key := (compress, dtype)) not in self._tiled:
            self._tiled[key] = self.make_tiled(compress, dtype, {})
        return self._tiled[key]

    def make_tiled(self, compress: bool, dtype: type, predictions: dict[int, np.ndarray]) -> TiledData:
        """Split the blocks into tiles of one width, imputing under the `predictions` of the blocks that have one."""
        matrices = [b.gram_root if compress and b.is_compressible else b.data.weighted for b in self.blocks]
        sum_of_squares = self.sum_of_squares
        for index, prediction in predictions.items():
            term = self.blocks[index].compute_imputation_term(prediction)
            matrices[index] = matrices[index] + term
            sum_of_squares += float(np.vdot(prediction, term)) / self.unit**2
        row_count = max(map(len, matrices))
        width = -(-row_count // (16 * -(-row_count // _MAX_TILE_WIDTH))) * 16
        shapes = [(-(-len(matrix) // width), matrix.shape[1], width) for matrix in matrices]
        starts = [0, *accumulate(tile_count * column_count for tile_count, column_count, _ in shapes)]
        has_missing = [block.missing_mask is not None for block in self.blocks]
        values = _allocate_aligned((starts[-1], width), dtype)
        missing_mask, tiles = np.zeros((starts[-1] * any(has_missing), width), dtype=bool), []
        for index, (block, matrix, shape) in enumerate(zip(self.blocks, matrices, shapes, strict=True)):
            start, stop = starts[index : index + 2]
            pack_tiles(np.require(matrix, float, ["C", "W"]), 1 / self.unit, values[start:stop].reshape(shape))
            if block.missing_mask is not None:
                padded = np.pad(block.missing_mask, [(0, shape[0] * width - len(matrix)), (0, 0)])
                missing_mask[start:stop] = padded.reshape(shape[0], width, -1).mT.reshape(-1, width)
            tiles += [(index, row, row + shape[1], has_missing[index]) for row in range(start, stop, shape[1])]
        penalty_weights = np.array([block.penalty_weight for block in self.blocks])
        return TiledData(values, missing_mask, np.array(tiles, dtype=np.int64), penalty_weights, sum_of_squares)
