"""The compiled steps of one sparse CP iteration.

The objective is Σ_b tr (X_b − A_b D_b) W_b (X_b − A_b D_b)ᵀ plus penalties, over the blocks b. A is the factor of the
long mode, and the design D is the Khatri–Rao product of the other (short) modes at the block's observed columns.

A model is stored as weights times unit-norm columns, so its L1 penalty is k·(weight·Πₘ λₘ‖fₘ‖₁)^(1/k) over the k
penalized modes, the minimum over all rescalings. Each update majorizes that penalty by a soft threshold in a penalized
mode and by a ridge in a unit-ball mode, and majorizes μ·weight by a ridge. The short-mode updates also majorize W by
the identity. Every update is then separable by row, and none increases the objective.

If only the features are penalized, a block's 1-norm is multiplied by the 2-norm of its own rows of each profile mode
(those after the samples). A block with its own times then has the same threshold as any other.

The kernels share one file because Numba's cache does not detect changes to a callee in another file.

Shapes, for rank R, B blocks and at most C observed columns in a block:

    tile, missing_mask       (columns, width)               `width` rows of a block's XW, transposed
    long_factor              (tile count, R, width)         A, in the same layout
    short_factors            (R, Σ short mode lengths)      unit-norm within each mode
    norms                    (3 + B, R)                     rows SCALE, WEIGHT, L1_RATIO, and each block's L1 ratio
    designs, projections     (B, R, C)                      D and AᵀXW, zero-padded
    grams, long_grams        (B, R, R)                      DWDᵀ and AᵀA
    lambdas, nonneg          (mode count,)                  the long mode first
    threshold, ridge         (R,)
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from rankpick.utils.jit import outer_kernel, subroutine

SCALE, WEIGHT, L1_RATIO = range(3)  # the multiplier of the stored long factor, its 2-norm, and 1-norm / 2-norm
BLOCK_L1_RATIOS = 3  # the first of the rows with each block's part of that ratio
_INFINITE_SLOPE = 1e30  # of a concave penalty at zero
_EPSILON = 1e-12
_MIN_BLOCKED_WIDTH = 64  # BLAS is faster on narrower tiles
RUNNING, CONVERGED, NEEDS_DOUBLE_PRECISION = range(3)  # the statuses of `run_descent`


class ColumnLayout(NamedTuple):
    """Maps the observed columns to factor rows, which are indices along axis 1 of `short_factors`.

    A segment is a run of adjacent columns in which only the row of `inner_mode` changes, by 1 per column.
    """

    mode_offsets: ndarray  # (short mode count + 1,) the first factor row of each mode
    inner_mode: int
    segments: ndarray  # (segment count, 3 + short mode count) block, first column, length, the first column's rows
    block_count: int
    column_count: int
    block_has_row: ndarray  # (B, factor row count)


class RowGroups(NamedTuple):
    """Factor rows that are observed with the same rows of the other modes, and so share a Gram matrix."""

    mode_offsets: ndarray  # (short mode count + 1,) the first group of each mode
    row_offsets: ndarray  # (group count + 1,) into `rows`
    rows: ndarray
    column_offsets: ndarray  # (group count × B + 1,) into `columns`
    columns: ndarray  # (n, short mode count) the factor rows of the columns in which a group's first row occurs


class PrecisionTerms(NamedTuple):
    """Each block's I − W = Σ_s shrinkage_s 1_s 1_sᵀ + basisᵀ basis. The middle axes are empty if every W is I."""

    subjects: ndarray  # (B, C)
    shrinkage: ndarray  # (B, subject count)
    basis: ndarray  # (B, fixed effect count, C)


class TiledData(NamedTuple):
    """The blocks' XW in tiles, which are stacked along axis 0."""

    values: ndarray  # (Σ columns over the tiles, width)
    missing_mask: ndarray  # the same shape, or empty if no cell is missing
    tiles: ndarray  # (tile count, 4) block, first row and stop row in `values`, whether the block has missing cells
    penalty_weights: ndarray  # (B,)
    sum_of_squares: float  # Σ tr XWXᵀ


class Penalties(NamedTuple):
    """In the units of the scaled data."""

    lambdas: ndarray
    mu: float
    nonneg: ndarray


class Schedule(NamedTuple):
    """The iteration counts and the stopping rule."""

    warmup_count: int  # initial iterations that use other penalties and are not recorded
    sweep_count: int  # per update of a constrained long mode
    round_count: int  # passes over the short modes per iteration
    tol: float
    min_window: int  # convergence is tested over min_window + iterations // window_divisor iterations
    window_divisor: int


class Iterate(NamedTuple):
    """A model, with the data as imputed under it. Kernels never modify one."""

    short_factors: ndarray
    norms: ndarray
    long_factor: ndarray
    values: ndarray  # as in `TiledData`
    sum_of_squares: float


@outer_kernel
def pack_tiles(matrix: ndarray, multiplier: float, tiles: ndarray) -> None:
    """Copy `matrix * multiplier` into `tiles` (tile count, columns, width)."""
    width = tiles.shape[2]
    for t in range(len(tiles)):
        rows = matrix[t * width : (t + 1) * width]
        for c in range(matrix.shape[1]):
            for i in range(len(rows)):
                tiles[t, c, i] = rows[i, c] * multiplier


@subroutine
def _get_padded(matrix: ndarray, row: int, column: int) -> float:
    """Return an element, or 0 out of bounds."""
    return matrix[row, column] if row < matrix.shape[0] and column < matrix.shape[1] else matrix.dtype.type(0)


@subroutine
def _multiply_thin(weights: ndarray, rows: ndarray, product: ndarray) -> None:
    """Write `weights @ rows` to `product`, whose row count must be rounded up to an even number.

    Without AVX-512, BLAS spends longer packing such thin operands than multiplying them. This uses 2 × 4 register
    blocking instead.
    """
    last, width = len(rows) - 1, rows.shape[1]
    if width < _MIN_BLOCKED_WIDTH:
        np.dot(weights, rows, product[: len(weights)])
        return
    for r in range(len(product)):
        for i in range(width):
            product[r, i] = 0
    for s in range(0, len(rows), 4):
        t, u, v = min(s + 1, last), min(s + 2, last), min(s + 3, last)
        for r in range(0, len(weights), 2):
            a, b = _get_padded(weights, r, s), _get_padded(weights, r, s + 1)
            c, d = _get_padded(weights, r, s + 2), _get_padded(weights, r, s + 3)
            e, f = _get_padded(weights, r + 1, s), _get_padded(weights, r + 1, s + 1)
            g, h = _get_padded(weights, r + 1, s + 2), _get_padded(weights, r + 1, s + 3)
            for i in range(width):
                w, x, y, z = rows[s, i], rows[t, i], rows[u, i], rows[v, i]
                product[r, i] += a * w + b * x + c * y + d * z
                product[r + 1, i] += e * w + f * x + g * y + h * z


@subroutine
def _add_inner_products(left: ndarray, right: ndarray, total: ndarray) -> None:
    """Add `right @ left.T` to `total`, with 2 × 4 register blocking."""
    last = len(left) - 1
    if left.shape[1] < _MIN_BLOCKED_WIDTH:
        product = np.empty((len(right), len(left)), left.dtype)
        np.dot(right, left.T, product)
        for s in range(len(right)):
            for r in range(len(left)):
                total[s, r] += product[s, r]
        return
    for r in range(0, len(left), 4):
        t, u, v = min(r + 1, last), min(r + 2, last), min(r + 3, last)
        for s in range(0, len(right), 2):
            next_row = min(s + 1, len(right) - 1)
            a = b = c = d = e = f = g = h = left.dtype.type(0)
            for i in range(left.shape[1]):
                w, x, y, z = left[r, i], left[t, i], left[u, i], left[v, i]
                first, second = right[s, i], right[next_row, i]
                a, b, c, d = a + w * first, b + x * first, c + y * first, d + z * first
                e, f, g, h = e + w * second, f + x * second, g + y * second, h + z * second
            sums = (a, b, c, d, e, f, g, h)
            for row in range(next_row - s + 1):
                for column in range(v - r + 1):
                    total[s + row, r + column] += sums[4 * row + column]


@subroutine
def _copy_columns(matrix: ndarray, column_count: int, like: ndarray) -> ndarray:
    """Return the first `column_count` columns, contiguous and in the dtype of `like`."""
    result = np.empty((len(matrix), column_count), like.dtype)
    for r in range(len(matrix)):
        for c in range(column_count):
            result[r, c] = matrix[r, c]
    return result


@subroutine
def _normalize_into(target: ndarray, vector: ndarray) -> float:
    """Write the unit vector to `target` and return the norm. A zero vector leaves the previous direction."""
    norm = 0.0
    for j in range(len(vector)):
        norm += vector[j] ** 2
    norm = np.sqrt(norm)
    if norm > 0:
        for j in range(len(vector)):
            target[j] = vector[j] / norm
    return norm


@subroutine
def _compute_designs(short_factors: ndarray, layout: ColumnLayout) -> ndarray:
    """Return D for each block."""
    segments = layout.segments
    designs = np.zeros((layout.block_count, len(short_factors), layout.column_count))
    for s in range(len(segments)):
        block, column, row = segments[s, 0], segments[s, 1], segments[s, 3 + layout.inner_mode]
        for r in range(len(short_factors)):
            outer = 1.0
            for m in range(segments.shape[1] - 3):
                outer *= short_factors[r, segments[s, 3 + m]] if m != layout.inner_mode else 1.0
            for j in range(segments[s, 2]):
                designs[block, r, column + j] = outer * short_factors[r, row + j]
    return designs


@subroutine
def _contract_projections(projections: ndarray, short_factors: ndarray, layout: ColumnLayout, mode: int) -> ndarray:
    """Multiply by every short mode except `mode`. The result has the shape of `short_factors`."""
    segments, targets = layout.segments, np.zeros(short_factors.shape)
    for s in range(len(segments)):
        block, column, row = segments[s, 0], segments[s, 1], segments[s, 3 + layout.inner_mode]
        for r in range(len(short_factors)):
            outer = 1.0
            for m in range(segments.shape[1] - 3):
                outer *= short_factors[r, segments[s, 3 + m]] if m != layout.inner_mode and m != mode else 1.0
            if mode == layout.inner_mode:
                for j in range(segments[s, 2]):
                    targets[r, row + j] += outer * projections[block, r, column + j]
            else:
                total = 0.0
                for j in range(segments[s, 2]):
                    total += short_factors[r, row + j] * projections[block, r, column + j]
                targets[r, segments[s, 3 + mode]] += outer * total
    return targets


@subroutine
def _apply_precision(designs: ndarray, precision: PrecisionTerms) -> ndarray:
    """Return DW for each block."""
    subjects, shrinkage, basis = precision
    if not shrinkage.shape[1]:
        return designs
    (_, rank, column_count), weighted = designs.shape, np.empty(designs.shape)
    for b in range(len(designs)):
        coefficients, levels = np.empty((rank, basis.shape[1])), np.zeros((shrinkage.shape[1], rank))
        np.dot(designs[b], basis[b].T, coefficients)
        np.dot(coefficients, basis[b], weighted[b])
        for c in range(column_count):
            s = subjects[b, c]
            for r in range(rank):
                levels[s, r] += shrinkage[b, s] * designs[b, r, c]
        for r in range(rank):
            for c in range(column_count):
                weighted[b, r, c] = designs[b, r, c] - weighted[b, r, c] - levels[subjects[b, c], r]
    return weighted


@subroutine
def _compute_profile_norms(short_factors: ndarray, layout: ColumnLayout, lambdas: ndarray, mode: int) -> ndarray:
    """Return the (B, R) multipliers of the blocks' 1-norms, divided by the squared norm in a profile mode `mode`."""
    multipliers, offsets = np.ones((layout.block_count, len(short_factors))), layout.mode_offsets
    for m in range(1, len(lambdas)):
        if lambdas[m] > 0 or layout.block_count == 1:
            return multipliers
    for b in range(layout.block_count):
        for r in range(len(short_factors)):
            for m in range(1, len(offsets) - 1):
                squares = 0.0
                for j in range(offsets[m], offsets[m + 1]):
                    squares += short_factors[r, j] ** 2 * layout.block_has_row[b, j]
                multipliers[b, r] *= 1 / max(np.sqrt(squares), _EPSILON) if m == mode else np.sqrt(squares)
    return multipliers


@subroutine
def _sum_l1_ratios(norms: ndarray, multipliers: ndarray, layout: ColumnLayout, row: int) -> None:
    """Set the row L1_RATIO to the weighted sum over the blocks that have factor row `row`, or over all if it is -1."""
    for r in range(norms.shape[1]):
        norms[L1_RATIO, r] = 0.0
        for b in range(layout.block_count):
            if row < 0 or layout.block_has_row[b, row]:
                norms[L1_RATIO, r] += multipliers[b, r] * norms[BLOCK_L1_RATIOS + b, r]


@subroutine
def _majorize_penalty(
    short_factors: ndarray, offsets: ndarray, norms: ndarray, lambdas: ndarray, mu: float, mode: int
) -> tuple[ndarray, ndarray, float]:
    """Return each component's soft threshold and ridge for an update of `mode`, and the total penalty."""
    rank = len(short_factors)
    threshold, ridge, penalty = np.zeros(rank), np.zeros(rank), 0.0
    for r in range(rank):
        weight = norms[WEIGHT, r]
        if mu > 0:
            penalty += mu * weight
            ridge[r] = mu / (2 * weight) if weight > _EPSILON else _INFINITE_SLOPE
        product, mode_l1_ratio, penalized_count = weight, 1.0, 0
        for m in range(len(lambdas)):
            if lambdas[m] > 0:
                l1_ratio = norms[L1_RATIO, r] if m == 0 else 0.0
                if m > 0:
                    for j in range(offsets[m - 1], offsets[m]):
                        l1_ratio += abs(short_factors[r, j])
                product *= lambdas[m] * l1_ratio
                penalized_count += 1
                if m == mode:
                    mode_l1_ratio = l1_ratio
        if penalized_count == 0:
            continue
        mode_penalty = product if penalized_count == 1 else product ** (1.0 / penalized_count)
        penalty += penalized_count * mode_penalty
        if lambdas[mode] == 0:
            ridge[r] += mode_penalty / (2 * weight**2) if weight > _EPSILON else _INFINITE_SLOPE
        elif penalized_count == 1:
            threshold[r] = lambdas[mode] / 2
        else:
            threshold[r] = mode_penalty / (2 * weight * mode_l1_ratio) if weight > _EPSILON else _INFINITE_SLOPE
    return threshold, ridge, penalty


@subroutine
def _solve_ridge(gram: ndarray, ridge: ndarray, target: ndarray, solution: ndarray) -> None:
    """Write (gram + diag(ridge))⁻¹ target to `solution`, by Cholesky. LAPACK's call overhead would dominate."""
    rank, width = target.shape
    lower = np.empty((rank, rank))  # its diagonal holds reciprocals
    for r in range(rank):
        for s in range(r + 1):
            value = gram[r, s]
            for t in range(s):
                value -= lower[r, t] * lower[s, t]
            lower[r, s] = value * lower[s, s] if s < r else 1 / np.sqrt(max(value + ridge[r] + _EPSILON, _EPSILON))
        pivot = lower[r, r]
        for j in range(width):
            solution[r, j] = pivot * target[r, j]
        for s in range(r):
            multiplier = pivot * lower[r, s]
            for j in range(width):
                solution[r, j] -= multiplier * solution[s, j]
    for r in range(rank - 1, -1, -1):
        pivot = lower[r, r]
        for j in range(width):
            solution[r, j] *= pivot
        for s in range(r):
            multiplier = lower[r, s]
            for j in range(width):
                solution[s, j] -= multiplier * solution[r, j]


@subroutine
def _get_other_component(index: int, component: int, rank: int) -> int:
    """Return the `index`-th component other than `component`. Indices past the end are padding and repeat one."""
    index = min(index, max(rank - 2, 0))
    return min(index + (index >= component), rank - 1)


@subroutine
def _make_sweep_table(gram: ndarray, threshold: ndarray, ridge: ndarray, like: ndarray) -> ndarray:
    """Return rows of threshold, curvature and off-diagonal Gram entries, the last padded to a multiple of 4."""
    rank = len(gram)
    table = np.zeros((rank, 2 + max((rank + 2) // 4, 1) * 4), like.dtype)
    for r in range(rank):
        table[r, 0] = threshold[r]
        table[r, 1] = max(gram[r, r] + ridge[r], _EPSILON)
        for index in range(rank - 1):
            table[r, 2 + index] = gram[r, _get_other_component(index, r, rank)]
    return table


@subroutine
def _sweep_components(factor: ndarray, target: ndarray, table: ndarray, nonneg: bool, scratch: ndarray) -> float:
    """Run one pass of coordinate descent in place, and return the curvature-weighted squared step.

    The other components are subtracted from the target four at a time, through the two rows of `scratch`. The loop is
    memory-bound, so the last four are fused with the update.
    """
    rank, width = factor.shape
    real, last_index, squared_step = factor.dtype.type, table.shape[1] - 6, 0.0
    for r in range(rank):
        residual = target[r]
        for index in range(0, last_index + 1, 4):
            s, t = _get_other_component(index, r, rank), _get_other_component(index + 1, r, rank)
            u, v = _get_other_component(index + 2, r, rank), _get_other_component(index + 3, r, rank)
            a, b, c, d = table[r, index + 2], table[r, index + 3], table[r, index + 4], table[r, index + 5]
            if index < last_index:
                partial = scratch[index // 4 % 2]
                for i in range(width):
                    partial[i] = residual[i] - a * factor[s, i] - b * factor[t, i] - c * factor[u, i] - d * factor[v, i]
                residual = partial
                continue
            upper = table[r, 0]
            lower = real(-3e38) if nonneg else -upper
            step_size, change = real(1) / table[r, 1], real(0)
            for i in range(width):
                value = residual[i] - a * factor[s, i] - b * factor[t, i] - c * factor[u, i] - d * factor[v, i]
                new = (value - max(min(value, upper), lower)) * step_size
                change += (new - factor[r, i]) * (new - factor[r, i])
                factor[r, i] = new
            squared_step += change * table[r, 1]
    return squared_step


@subroutine
def _extrapolate_short_factors(
    short_factors: ndarray, previous: ndarray, momentum: float, offsets: ndarray, nonneg: ndarray
) -> ndarray:
    extrapolated, vector = np.empty(short_factors.shape), np.empty(short_factors.shape[1])
    for r in range(len(short_factors)):
        for mode in range(len(offsets) - 1):
            start, stop = offsets[mode], offsets[mode + 1]
            for j in range(start, stop):
                extrapolated[r, j] = short_factors[r, j]
                value = short_factors[r, j] + momentum * (short_factors[r, j] - previous[r, j])
                vector[j] = max(value, 0.0) if nonneg[mode + 1] else value
            _normalize_into(extrapolated[r, start:stop], vector[start:stop])
    return extrapolated


@subroutine
def _impute_tile(
    tile: ndarray,
    missing_mask: ndarray,
    factor: ndarray,
    weighted_design: ndarray,
    basis: ndarray,
    subjects: ndarray,
    shrinkage: ndarray,
    imputed: ndarray,
) -> float:
    """Move the missing cells towards their conditional mean by the step X −= mask ∘ (X − AD)W.

    The step is exact if W = I and a majorization otherwise. Writes the new XW, and returns the change in tr XWXᵀ.
    """
    (column_count, width), real, change = tile.shape, tile.dtype.type, 0.0
    step = np.empty(tile.shape, tile.dtype)
    np.dot(weighted_design.T, factor, step)
    flat_tile, flat_mask, flat_step, flat_imputed = tile.ravel(), missing_mask.ravel(), step.ravel(), imputed.ravel()
    if not len(shrinkage):  # W = I
        for i in range(len(flat_tile)):
            old, predicted = flat_tile[i], flat_step[i]
            new = predicted if flat_mask[i] else old
            flat_imputed[i] = new
            change += np.float64((new - old) * (new + old))
        return change
    for i in range(len(flat_tile)):
        residual = flat_tile[i] - flat_step[i]
        flat_step[i] = residual if flat_mask[i] else real(0)
    coefficients, levels = np.empty((len(basis), width), tile.dtype), np.zeros((len(shrinkage), width), tile.dtype)
    np.dot(basis, step, coefficients)
    np.dot(basis.T, coefficients, imputed)
    for c in range(column_count):
        s, multiplier = subjects[c], real(shrinkage[subjects[c]])
        for i in range(width):
            levels[s, i] += multiplier * step[c, i]
    for c in range(column_count):
        s = subjects[c]
        for i in range(width):
            imputed[c, i] += levels[s, i]
    for i in range(len(flat_tile)):
        flat_imputed[i] += flat_tile[i] - flat_step[i]
        change -= np.float64(flat_step[i] * (flat_tile[i] + flat_imputed[i]))
    return change


@subroutine
def _update_long_factor(
    data: TiledData,
    precision: PrecisionTerms,
    current: Iterate,
    previous: Iterate,
    momentum: float,
    designs: ndarray,
    weighted_designs: ndarray,
    threshold: ndarray,
    profile_norms: ndarray,
    ridge: ndarray,
    nonneg: bool,
    sweep_count: int,
) -> tuple[ndarray, ndarray, float, ndarray, ndarray, ndarray, float]:
    """Compute the next long factor A, reading each tile once while it is in cache.

    It is the exact solution if `sweep_count` is 0. Returns A, the imputed data and their sum of squares, AᵀXW, AᵀA,
    A's penalty-weighted 1-norms (B, R), and the squared step of the first sweep.
    """
    values, sum_of_squares, squared_step = current.values, current.sum_of_squares, 0.0
    (_, rank, width), real = current.long_factor.shape, values.dtype.type
    long_factor = np.empty(current.long_factor.shape, values.dtype)
    imputed = np.empty(values.shape, values.dtype) if len(data.missing_mask) else values
    projections, long_grams = np.zeros(designs.shape), np.zeros((len(designs), rank, rank))
    l1_norms = np.zeros((len(designs), rank))
    target, scratch = np.empty((rank + rank % 2, width), values.dtype), np.empty((2, width), values.dtype)
    gram, solved, t = np.empty((rank, rank)), np.empty(designs.shape[1:]), 0
    for b in range(len(designs)):
        column_count, has_missing = data.tiles[t, 2] - data.tiles[t, 1], data.tiles[t, 3]
        np.dot(weighted_designs[b], designs[b].T, gram)
        if not sweep_count:
            _solve_ridge(gram, ridge, designs[b], solved)
        design = _copy_columns(designs[b] if sweep_count else solved, column_count, values)
        weighted_design = _copy_columns(weighted_designs[b], column_count * has_missing, values)
        basis = _copy_columns(precision.basis[b], column_count * has_missing, values)
        table = _make_sweep_table(gram, threshold, ridge, values)
        for r in range(rank):
            table[r, 0] *= data.penalty_weights[b] * profile_norms[b, r]
        while t < len(data.tiles) and data.tiles[t, 0] == b:
            start, stop, factor = data.tiles[t, 1], data.tiles[t, 2], long_factor[t]
            for r in range(rank if sweep_count or has_missing else 0):
                x, y = real((1 + momentum) * current.norms[SCALE, r]), real(momentum * previous.norms[SCALE, r])
                for i in range(width):
                    factor[r, i] = x * current.long_factor[t, r, i] - y * previous.long_factor[t, r, i]
            tile = imputed[start:stop]
            if has_missing:
                mask, subjects, shrinkage = data.missing_mask[start:stop], precision.subjects[b], precision.shrinkage[b]
                sum_of_squares += _impute_tile(
                    values[start:stop], mask, factor, weighted_design, basis, subjects, shrinkage, tile
                )
            elif len(data.missing_mask):
                for c in range(column_count):
                    for i in range(width):
                        tile[c, i] = values[start + c, i]
            _multiply_thin(design, tile, target)
            for r in range(0 if sweep_count else rank):
                for i in range(width):
                    factor[r, i] = target[r, i]
            for sweep in range(sweep_count):
                sweep_step = _sweep_components(factor, target, table, nonneg, scratch)
                squared_step += sweep_step if sweep == 0 else 0.0
            for left, total in ((tile, projections[b]), (factor, long_grams[b])):
                _add_inner_products(left, factor, total)
            for r in range(rank):
                l1_norm = real(0)
                for i in range(width):
                    l1_norm += abs(factor[r, i])
                l1_norms[b, r] += data.penalty_weights[b] * l1_norm
            t += 1
    return long_factor, imputed, sum_of_squares, projections, long_grams, l1_norms, squared_step


@subroutine
def _normalize_long_statistics(projections: ndarray, long_grams: ndarray, l1_norms: ndarray) -> ndarray:
    """Rescale AᵀXW and AᵀA in place to a unit-norm A, and return A's norms."""
    block_count, rank, column_count = projections.shape
    norms = np.zeros((BLOCK_L1_RATIOS + block_count, rank))
    for r in range(rank):
        for b in range(block_count):
            norms[WEIGHT, r] += long_grams[b, r, r]
        norms[WEIGHT, r] = np.sqrt(norms[WEIGHT, r])
        norms[SCALE, r] = 1 / norms[WEIGHT, r] if norms[WEIGHT, r] > _EPSILON else 0.0
    for b in range(block_count):
        for r in range(rank):
            scale = norms[SCALE, r]
            norms[BLOCK_L1_RATIOS + b, r] = l1_norms[b, r] * scale
            for c in range(column_count):
                projections[b, r, c] *= scale
            for s in range(rank):
                long_grams[b, r, s] *= scale * norms[SCALE, s]
            long_grams[b, r, r] += 0.0 if scale else 1.0
    return norms


@subroutine
def _majorize_projections(
    designs: ndarray, weighted_designs: ndarray, norms: ndarray, projections: ndarray, long_grams: ndarray
) -> tuple[ndarray, float]:
    """Return AᵀXW + AᵀA D (I − W), and the constant with which its unweighted loss majorizes the weighted one at D."""
    block_count, rank, column_count = designs.shape
    majorized, nuisance, constant = np.empty(designs.shape), np.empty((rank, column_count)), 0.0
    for b in range(block_count):
        for r in range(rank):
            weight = norms[WEIGHT, r]
            for c in range(column_count):
                nuisance[r, c] = weight * (designs[b, r, c] - weighted_designs[b, r, c])
        np.dot(long_grams[b], nuisance, majorized[b])
        for r in range(rank):
            weight = norms[WEIGHT, r]
            for c in range(column_count):
                constant += weight * designs[b, r, c] * majorized[b, r, c]
                majorized[b, r, c] += projections[b, r, c]
    return majorized, constant


@subroutine
def _compute_group_gram(
    short_factors: ndarray, long_grams: ndarray, groups: RowGroups, group: int, mode: int
) -> ndarray:
    """Return the Gram matrix of the least-squares problem of each row in `group`."""
    rank, columns = len(short_factors), groups.columns
    gram = np.zeros((rank, rank))
    for b in range(len(long_grams)):
        start = groups.column_offsets[group * len(long_grams) + b]
        design = np.empty((rank, groups.column_offsets[group * len(long_grams) + b + 1] - start))
        for c in range(design.shape[1]):
            for r in range(rank):
                design[r, c] = 1.0
            for m in range(columns.shape[1]):
                row = columns[start + c, m]
                for r in range(rank if m != mode else 0):
                    design[r, c] *= short_factors[r, row]
        for r in range(rank):
            for s in range(r + 1):
                total = 0.0
                for c in range(design.shape[1]):
                    total += design[r, c] * design[s, c]
                gram[s, r] = gram[r, s] = gram[r, s] + total * long_grams[b, r, s]
    return gram


@subroutine
def _evaluate_quadratic(gram: ndarray, ridge: ndarray, target: ndarray, factor: ndarray) -> float:
    """Return the sum of fᵀ(gram + diag(ridge))f − 2fᵀt over the columns f of `factor` and t of `target`."""
    total = 0.0
    for r in range(len(gram)):
        for j in range(factor.shape[1]):
            total += factor[r, j] * ((gram[r, r] + ridge[r]) * factor[r, j] - 2 * target[r, j])
        for s in range(r):
            inner_product = 0.0
            for j in range(factor.shape[1]):
                inner_product += factor[r, j] * factor[s, j]
            total += 2 * gram[r, s] * inner_product
    return total


@subroutine
def _update_short_mode(
    short_factors: ndarray,
    norms: ndarray,
    projections: ndarray,
    long_grams: ndarray,
    layout: ColumnLayout,
    groups: RowGroups,
    penalties: Penalties,
    mode: int,
) -> tuple[float, float]:
    """Update one short mode and the weights in place. Returns the squared step and the loss minus tr XWXᵀ."""
    (lambdas, mu, nonneg), offsets, rank = penalties, layout.mode_offsets, len(short_factors)
    targets, squared_step, loss = _contract_projections(projections, short_factors, layout, mode), 0.0, 0.0
    multipliers, has_own_ridges = _compute_profile_norms(short_factors, layout, lambdas, mode), mode > 0
    for m in range(1, len(lambdas)):
        has_own_ridges = has_own_ridges and lambdas[m] == 0 and layout.block_count > 1
    _sum_l1_ratios(norms, multipliers, layout, -1)
    threshold, ridge, _ = _majorize_penalty(short_factors, offsets, norms, lambdas, mu, mode + 1)
    is_linear = lambdas[mode + 1] == 0 and not nonneg[mode + 1]
    for group in range(groups.mode_offsets[mode], groups.mode_offsets[mode + 1]):
        rows = groups.rows[groups.row_offsets[group] : groups.row_offsets[group + 1]]
        if has_own_ridges:  # only the blocks that have these rows penalize them
            _sum_l1_ratios(norms, multipliers, layout, np.int64(rows[0]))  # type: ignore[arg-type]
            ridge = _majorize_penalty(short_factors, offsets, norms, lambdas, mu, mode + 1)[1]
        gram = _compute_group_gram(short_factors, long_grams, groups, group, mode)
        factor, target = np.empty((rank, len(rows))), np.empty((rank, len(rows)))
        for r in range(rank):
            for j in range(len(rows)):
                factor[r, j], target[r, j] = short_factors[r, rows[j]] * norms[WEIGHT, r], targets[r, rows[j]]
        if is_linear:  # at the solution f the quadratic equals −fᵀtarget
            squared_step += _evaluate_quadratic(gram, ridge, target, factor)
            _solve_ridge(gram, ridge, target, factor)
            for r in range(rank):
                for j in range(len(rows)):
                    squared_step += factor[r, j] * target[r, j]
                    loss -= factor[r, j] * (target[r, j] + (ridge[r] + _EPSILON) * factor[r, j])
        else:
            table, scratch = _make_sweep_table(gram, threshold, ridge, factor), np.empty((2, len(rows)))
            for sweep in range(3):
                sweep_step = _sweep_components(factor, target, table, nonneg[mode + 1], scratch)
                squared_step += sweep_step if sweep == 0 else 0.0
            loss += _evaluate_quadratic(gram, np.zeros(rank), target, factor)
        for r in range(rank):
            for j in range(len(rows)):
                targets[r, rows[j]] = factor[r, j]
    start, stop = offsets[mode], offsets[mode + 1]
    for r in range(rank):
        norms[WEIGHT, r] = _normalize_into(short_factors[r, start:stop], targets[r, start:stop])
    return squared_step, loss


@outer_kernel
def run_descent(
    data: TiledData,
    layout: ColumnLayout,
    groups: RowGroups,
    precision: PrecisionTerms,
    penalties: Penalties,
    warmup_penalties: Penalties,
    current: Iterate,
    schedule: Schedule,
    losses: ndarray,
    count: int,
) -> tuple[Iterate, ndarray, int, int]:
    """Iterate with momentum, writing the objectives to `losses[count:]` until it is full or the fit converges.

    Convergence needs that neither an exact update nor the last several iterations together gain `tol` of the
    objective: one small change is no evidence, because CP crosses long plateaus. Under W the objective is that of the
    majorizer, which is tight at convergence. Returns the iterate, its unit-norm AᵀA, the new count and the status.
    """
    previous, offsets, is_single = current, layout.mode_offsets, current.values.itemsize == 4
    rank, warmup_count, accepted_count, status = len(current.short_factors), schedule.warmup_count, 0, RUNNING
    accepted_grams, is_weighted = np.zeros((layout.block_count, rank, rank)), precision.shrinkage.shape[1] > 0
    # The tiles' rounding errors partly cancel.
    epsilon = 1e-7 * min(1.0, 2 / np.sqrt(len(data.tiles))) if is_single else 1e-15
    while count < len(losses) and status == RUNNING:
        active = warmup_penalties if warmup_count else penalties
        (lambdas, mu, nonneg), momentum = active, accepted_count / (accepted_count + 1)
        factors = _extrapolate_short_factors(current.short_factors, previous.short_factors, momentum, offsets, nonneg)
        threshold, ridge, _ = _majorize_penalty(factors, offsets, current.norms, lambdas, mu, 0)
        designs = _compute_designs(factors, layout)
        weighted = _apply_precision(designs, precision)
        multipliers = _compute_profile_norms(factors, layout, lambdas, 0)
        sweep_count = schedule.sweep_count if lambdas[0] or nonneg[0] else 0
        long_factor, values, sum_of_squares, projections, long_grams, l1_norms, squared_step = _update_long_factor(
            data,
            precision,
            current,
            previous,
            momentum,
            designs,
            weighted,
            threshold,
            multipliers,
            ridge,
            nonneg[0],
            sweep_count,
        )
        norms = _normalize_long_statistics(projections, long_grams, l1_norms)
        majorized, constant, loss, magnitude = projections, 0.0, 0.0, 0.0
        for round_index in range(schedule.round_count):
            if is_weighted:
                if round_index:
                    designs = _compute_designs(factors, layout)
                    weighted = _apply_precision(designs, precision)
                majorized, constant = _majorize_projections(designs, weighted, norms, projections, long_grams)
            for mode in range(len(offsets) - 1):
                step, loss = _update_short_mode(factors, norms, majorized, long_grams, layout, groups, active, mode)
                squared_step += step if round_index == 0 else 0.0
        _sum_l1_ratios(norms, _compute_profile_norms(factors, layout, lambdas, 0), layout, -1)
        loss += sum_of_squares + constant + _majorize_penalty(factors, offsets, norms, lambdas, mu, 0)[2]
        for r in range(rank):
            norms[SCALE, r] *= norms[WEIGHT, r]
            magnitude += norms[WEIGHT, r] ** 2
        if is_single and not momentum and not -0.01 * data.sum_of_squares < loss < np.inf:
            return current, accepted_grams, count, NEEDS_DOUBLE_PRECISION  # nearly collinear components
        last_loss, rounding = losses[count - 1] if count else np.inf, magnitude * epsilon
        is_accepted = not momentum or loss <= last_loss + 0.3 * rounding
        if is_accepted:
            previous, current = current, Iterate(factors, norms, long_factor, values, sum_of_squares)
            accepted_grams = long_grams
        if warmup_count:
            warmup_count -= 1
            continue
        accepted_count = accepted_count + 1 if is_accepted else 0
        losses[count] = loss if is_accepted else last_loss
        count += 1
        tolerance = schedule.tol * max(losses[count - 1], 1e-9 * data.sum_of_squares)
        window = min(schedule.min_window + count // schedule.window_divisor, 100)
        gain = losses[count - 1 - window] - loss if count > window else np.inf
        if is_accepted and squared_step <= max(tolerance, 1e-14 * magnitude) and gain <= max(tolerance, rounding):
            status = CONVERGED
        is_stalled = count > 5 and losses[count - 6] - losses[count - 1] < 3 * rounding
        if is_single and rounding > tolerance and (status == CONVERGED or is_stalled):
            status = NEEDS_DOUBLE_PRECISION
    return current, accepted_grams, count, status


@outer_kernel
def eliminate_components(long_grams: ndarray, weights: ndarray, inverses: ndarray, count: int) -> ndarray:
    """Return a mask of the `count` components that backward elimination keeps. `inverses` (DWDᵀ)⁻¹ is overwritten.

    Each step drops the component whose removal, with the other long factors refitted, adds the least squared error.
    """
    block_count, rank, _ = long_grams.shape
    kept, grams, slopes = np.empty(rank, np.bool_), np.empty(long_grams.shape), np.empty(rank)
    for r in range(rank):
        kept[r] = True
        for b in range(block_count):
            for s in range(rank):
                grams[b, r, s] = long_grams[b, r, s] * weights[r] * weights[s]
    for _ in range(rank - count):
        dropped, min_cost = -1, 0.0
        for r in range(rank):
            cost = 0.0
            for b in range(block_count):
                cost += grams[b, r, r] / inverses[b, r, r]
            if kept[r] and (dropped < 0 or cost <= min_cost):
                dropped, min_cost = r, cost
        kept[dropped] = False
        for b in range(block_count):
            gram, inverse = grams[b], inverses[b]
            for r in range(rank):
                slopes[r] = inverse[r, dropped] / inverse[dropped, dropped]
            for r in range(rank):
                for s in range(rank):
                    if kept[r] and kept[s]:
                        gram[r, s] -= slopes[r] * gram[dropped, s] + slopes[s] * gram[r, dropped]
                        gram[r, s] += slopes[r] * slopes[s] * gram[dropped, dropped]
                        inverse[r, s] -= slopes[r] * inverse[dropped, s]
    return kept


@outer_kernel
def find_largest_residuals(
    data: TiledData, current: Iterate, weighted_designs: ndarray, positive_only: bool, count: int
) -> tuple[ndarray, ndarray]:
    """Return the `count` rows of (X − AD)W with the largest norms, (count, C), and their block indices."""
    _, rank, column_count = weighted_designs.shape
    values, width = current.values, current.values.shape[1]
    rows, blocks, row_errors = np.zeros((count, column_count)), np.zeros(count, np.int64), np.zeros(count)
    for t in range(len(data.tiles)):
        block, start, stop = data.tiles[t, 0], data.tiles[t, 1], data.tiles[t, 2]
        design = _copy_columns(weighted_designs[block], stop - start, values)
        for r in range(rank):
            for c in range(stop - start):
                design[r, c] *= current.norms[SCALE, r]
        residuals, errors = np.empty((stop - start, width), values.dtype), np.zeros(width)
        np.dot(design.T, current.long_factor[t], residuals)
        floor = values.dtype.type(0 if positive_only else -3e38)
        for c in range(stop - start):
            for i in range(width):
                residuals[c, i] = max(values[start + c, i] - residuals[c, i], floor)
                errors[i] += residuals[c, i] * residuals[c, i]
        for i in range(width):
            smallest = 0
            for j in range(count):
                smallest = j if row_errors[j] < row_errors[smallest] else smallest
            if errors[i] > row_errors[smallest]:
                row_errors[smallest], blocks[smallest] = errors[i], block
                for c in range(column_count):
                    rows[smallest, c] = residuals[c, i] if c < stop - start else 0.0
    return rows, blocks


@outer_kernel
def compute_designs(
    short_factors: ndarray, norms: ndarray, layout: ColumnLayout, precision: PrecisionTerms, penalties: Penalties
) -> tuple[ndarray, ndarray, ndarray]:
    """Return D, DW and the ridge of the long mode's subproblem."""
    designs = _compute_designs(short_factors, layout)
    ridge = _majorize_penalty(short_factors, layout.mode_offsets, norms, penalties.lambdas, penalties.mu, 0)[1]
    return designs, _apply_precision(designs, precision), ridge


@outer_kernel
def compute_profile_norms(short_factors: ndarray, layout: ColumnLayout, lambdas: ndarray) -> ndarray:
    """Return the (B, R) multipliers of the blocks' 1-norms in the penalty."""
    return _compute_profile_norms(short_factors, layout, lambdas, 0)
