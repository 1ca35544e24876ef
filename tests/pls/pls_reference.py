"""Textbook SIMPLS in 120-digit decimal arithmetic, as an answer that shares nothing with the package."""

from decimal import Decimal, localcontext

import numpy as np

_to_decimals = np.vectorize(Decimal, otypes=[object])


def _find_top_eigenvector(matrix):
    for _ in range(30):
        matrix = matrix @ matrix
        matrix = matrix / matrix.trace()
    return matrix[matrix.diagonal().argmax()]


def compute_exact_predictions(X, Y, X_new, components, scale=False):
    """Components × new rows × responses."""
    with localcontext(prec=120):
        X, Y, X_new = _to_decimals(X), _to_decimals(Y.reshape(len(Y), -1)), _to_decimals(X_new)
        x_mean, y_mean = X.sum(axis=0) / len(X), Y.sum(axis=0) / len(X)
        X, X_new = X - x_mean, X_new - x_mean
        if scale:
            sd = np.array([(column @ column / (len(X) - 1)).sqrt() or Decimal(1) for column in X.T])
            X, X_new = X / sd, X_new / sd
        cross, basis, predicted, predictions = X.T @ (Y - y_mean), [], y_mean, []
        for _ in range(components):
            weight = cross @ _find_top_eigenvector(cross.T @ cross)
            score = X @ weight
            predicted = predicted + np.outer(X_new @ weight, score @ (Y - y_mean) / (score @ score))
            predictions.append(predicted)
            loading = X.T @ score
            for unit in basis:
                loading = loading - unit * (unit @ loading)
            basis.append(loading / (loading @ loading).sqrt())
            cross = cross - np.outer(basis[-1], basis[-1] @ cross)
        return np.array(predictions, dtype=float)


def compute_exact_errors(X, Y, segments, components, scale=False):
    """RMSEP (components × responses) and the fold matrix, both from 1 component."""
    Y = Y.reshape(len(Y), -1)
    squares = [
        (
            compute_exact_predictions(
                np.delete(X, held_out, 0), np.delete(Y, held_out, 0), X[held_out], components, scale
            )
            - Y[held_out]
        )
        ** 2
        for held_out in segments
    ]
    return np.sqrt(np.concatenate(squares, axis=1).mean(axis=1)), np.sqrt([s.mean(axis=(1, 2)) for s in squares])
