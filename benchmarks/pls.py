"""Cross-validated PLS: its speed beside other libraries, and how often it finds noise and real signal.

    pip install ikpls pls4all scikit-learn
    python benchmarks/pls.py speed [--folds 5] [--components 8]
    python benchmarks/pls.py chance [--tables 300] [--seed 7000]

speed: every library gets one thread, the same consecutive folds, and its quickest way to the whole error curve,
one fit a fold. rankpick's time also covers checking the input and choosing the components. Each time is the best
of several calls. With one response, a peer's curve must agree with rankpick's.

chance: the share of tables for which a model is recommended, with defaults.
"""

import argparse
import contextlib
import ctypes
import io
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version

import numpy as np
import pls4all
from ikpls.fast_cross_validation.numpy import PLS as FastCVPLS
from ikpls.numpy import PLS
from pls4all._model import _matrix_view
from sklearn.cross_decomposition import PLSRegression
from threadpoolctl import threadpool_limits

import rankpick
from rankpick.config.settings import PLSSettings
from rankpick.datasets import make_spectra

SIZES = [(200, 30), (60, 401), (500, 5000), (2000, 1000), (20000, 200)]
# Responses, scaling, and the rank to which X is cut.
VARIANTS = {
    "one response": (1, False, None),
    "scaled": (1, True, None),
    "four responses": (4, False, None),
    "rank 6": (1, False, 6),
}
# Rows, predictors and folds of further tables with one response: leave-one-out, and a tiny one.
OTHER_DESIGNS = [(60, 401, 60), (200, 30, 200), (50, 10, 5)]
MIN_SECONDS = 0.15

# Rows, predictors, and what else `draw_table` takes.
STUDIES = [
    (12, 3, {}),
    (20, 100, {}),
    (60, 1000, {}),
    (100, 1, {}),
    (300, 20, {}),
    (30, 50, {"responses": 20}),
    (20, 100, {"responses": 20}),
    (40, 100, {"heavy_tails": True}),
    (60, 100, {"scans": (3, 3)}),
    (60, 100, {"scans": (1, 6)}),
    (60, 30, {"batches": 6}),
]

Runner = Callable[[], np.ndarray]  # returns the mean over folds of the RMSE, from 1 component


@dataclass
class Problem:
    X: np.ndarray
    Y: np.ndarray
    segments: list[np.ndarray]
    components: int
    scale: bool


def run_rankpick(problem: Problem) -> np.ndarray:
    cv = rankpick.pls_cv(problem.X, problem.Y, problem.components, len(problem.segments), problem.scale)
    assert cv.n_components
    return cv.fold_rmse.mean(axis=0)


def compute_fold_rmse(observed: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    return np.sqrt(((predicted - observed) ** 2).mean(axis=(1, 2)))


def make_ikpls_runners(problem: Problem) -> dict[str, Runner]:
    """Both algorithms, with and without its fast cross-validation. Algorithm 2 forms p × p matrices."""
    n, p = problem.X.shape
    folds = np.repeat(np.arange(len(problem.segments)), [len(test_rows) for test_rows in problem.segments])

    def compute_curve(kind: type, algorithm: int) -> np.ndarray:
        model = kind(algorithm=algorithm, scale_X=problem.scale, scale_Y=False, ddof=1, copy=False)
        scores = model.cross_validate(
            problem.X, problem.Y, problem.components, folds, compute_fold_rmse, n_jobs=1, verbose=0
        )
        return np.mean(list(scores.values()), axis=0)

    return {
        f"{label} {algorithm}": partial(compute_curve, kind, algorithm)
        for label, kind in (("plain", PLS), ("fast CV", FastCVPLS))
        for algorithm in ((1, 2) if p <= max(n, 500) else (1,))
    }


def make_pls4all_runner(problem: Problem) -> Runner:
    """Its C routine, called directly with the folds ready: the Python wrapper copies X value by value."""
    context, config = pls4all.Context(), pls4all.Config()
    config.solver, config.scale_x, config.scale_y = pls4all.Solver.SIMPLS, False, False
    bank, plan = pls4all.OperatorBank(), pls4all.ValidationPlan()
    bank.add(pls4all.OperatorKind.IDENTITY)
    plan.n_samples = len(problem.X)
    for test_rows in problem.segments:
        plan.add_fold(np.delete(np.arange(len(problem.X)), test_rows).tolist(), test_rows.tolist())

    def compute_curve() -> np.ndarray:
        X, Y, result = _matrix_view(problem.X), _matrix_view(problem.Y), ctypes.c_void_p()
        status = pls4all.lib.n4m_model_selection_aom_pls_select(
            context.handle,
            config.handle,
            bank.handle,
            ctypes.byref(X),
            ctypes.byref(Y),
            plan.handle,
            problem.components,
            ctypes.byref(result),
        )
        if status:
            raise pls4all.Pls4allError(status, "cross-validation failed")
        return np.array(pls4all.AomGlobalResult(result).rmse_curves[0])

    return compute_curve


def run_sklearn(problem: Problem) -> np.ndarray:
    errors = []
    for test_rows in problem.segments:
        X, Y = np.delete(problem.X, test_rows, axis=0), np.delete(problem.Y, test_rows, axis=0)
        y_mean, y_sd = Y.mean(axis=0), Y.std(axis=0, ddof=1) if problem.scale else 1
        model = PLSRegression(problem.components, scale=problem.scale, copy=False).fit(X, Y)
        parts = model.transform(problem.X[test_rows]).T[:, :, None] * model.y_loadings_.T[:, None]
        errors.append(compute_fold_rmse(problem.Y[test_rows], parts.cumsum(axis=0) * y_sd + y_mean))
    return np.mean(errors, axis=0)


def measure_milliseconds(compute_curve: Runner, expected: np.ndarray | None = None) -> float:
    times: list[float] = []
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        while sum(times) < MIN_SECONDS or (len(times) < 3 and sum(times) < 3 * MIN_SECONDS):
            start = time.process_time()
            rmse = compute_curve()
            times.append(time.process_time() - start)
    if expected is not None:
        np.testing.assert_allclose(rmse[: len(expected)], expected, rtol=1e-4)
    return 1000 * min(times)


def measure_row(problem: Problem) -> list[str]:
    # With several responses the peers run other algorithms, whose curves rightly differ.
    expected = run_rankpick(problem) if problem.Y.shape[1] == 1 else None
    run_rankpick(problem)  # loads the compiled code
    rankpick_ms = measure_milliseconds(partial(run_rankpick, problem))
    ikpls, path = min(
        (measure_milliseconds(curve, expected), name) for name, curve in make_ikpls_runners(problem).items()
    )
    others = [
        measure_milliseconds(make_pls4all_runner(problem), None if problem.scale else expected),
        measure_milliseconds(partial(run_sklearn, problem), expected),
    ]
    cells = [f"{ms:,.{2 if ms < 10 else 1}f}" for ms in (rankpick_ms, ikpls, *others)]
    cells[1] += f" ({path})"
    return [*cells, f"{min(ikpls, *others) / rankpick_ms:.1f}×"]


def project_to_rank(X: np.ndarray, rank: int) -> np.ndarray:
    """X projected on the leading directions of its first rows."""
    directions = np.linalg.svd(X[:60] - X[:60].mean(axis=0), full_matrices=False).Vh[:rank]
    return X @ directions.T @ directions


def measure_speed(options: argparse.Namespace) -> None:
    peers = ", ".join(f"{name} {version(name)}" for name in ("ikpls", "pls4all", "scikit-learn"))
    print(f"CPU time in ms; {options.folds} folds, {options.components} components, one thread. {peers}.")
    print("pls4all’s cross-validation cannot scale, so its scaled rows time the unscaled problem.\n")
    print("| n × p | Case | rankpick | ikpls (best path) | pls4all | scikit-learn | Fastest peer ÷ rankpick |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for case, (responses, scale, rank) in VARIANTS.items():
        for n, p in SIZES:
            data = make_spectra(n, p, responses)
            X = data.X if rank is None else project_to_rank(data.X, rank)
            segments = np.array_split(np.arange(n), options.folds)
            cells = measure_row(Problem(X, data.Y, segments, options.components, scale))
            print(f"| {n} × {p} | {case} | {' | '.join(cells)} |", flush=True)
    for n, p, folds in OTHER_DESIGNS:
        data = make_spectra(n, p)
        cells = measure_row(Problem(data.X, data.Y, np.array_split(np.arange(n), folds), options.components, False))
        print(f"| {n} × {p} | {folds} folds | {' | '.join(cells)} |", flush=True)


def draw_table(rng, n, p, share, responses=1, heavy_tails=False, scans=None, batches=None) -> dict:
    """Arguments for `pls_cv`. `share` of the first response's variance is a factor of X; other responses are noise.

    With a `share` of 0, the tables are independent. A sample has between `scans` nearly equal rows. A batch shifts
    both tables, each by its own amount.
    """

    def draw(*shape):
        return rng.standard_t(2.5, shape) / np.sqrt(5) if heavy_tails else rng.normal(size=shape)

    X, Y, labels = draw(n, p), draw(n, responses), {}
    if share:
        factors = rng.normal(size=(n, min(3, p)))
        X = 0.5 * X + factors @ np.linalg.qr(rng.normal(size=(p, min(3, p)))).Q.T * np.sqrt(p)
        Y[:, 0] = np.sqrt(share) * factors[:, 0] + np.sqrt(1 - share) * Y[:, 0]
    if scans:
        ids = labels["ids"] = np.arange(n).repeat(rng.integers(scans[0], scans[1] + 1, n))[:n]
        X, Y = X[ids] + 0.05 * draw(n, p), Y[ids]
    if batches:
        groups = labels["groups"] = np.sort(np.r_[np.arange(batches), rng.integers(batches, size=n - batches)])
        X, Y = X + draw(batches, p)[groups], Y + 0.5 * draw(batches, responses)[groups]
    return {"X": X, "y": Y, **labels}


def measure_false_positives(options: argparse.Namespace) -> None:
    print(f"Tables for which a model is recommended, with seeds from {options.seed}.\n")
    print("| n × p | Also | Noise | Half of y is signal | 80% is signal |\n|---|---|--:|--:|--:|")
    for study, (n, p, keys) in enumerate(STUDIES):
        rng, cells = np.random.default_rng(options.seed + study), []
        # The permutation test stops early on noise, so noise tables are cheaper.
        for share, tables in ((0, options.tables), (0.5, options.tables // 10), (0.8, options.tables // 10)):
            count = sum(rankpick.pls_cv(**draw_table(rng, n, p, share, **keys)).recommended for _ in range(tables))
            cells.append(f"{count} of {tables}")
        also = ", ".join(f"{key} {value}" for key, value in keys.items())
        print(f"| {n} × {p} | {also} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure cross-validated PLS.")
    parser.add_argument("study", nargs="?", choices=["speed", "chance"], default="speed")
    parser.add_argument("--folds", type=int, default=PLSSettings().n_folds)
    parser.add_argument("--components", type=int, default=PLSSettings().max_components)
    parser.add_argument("--tables", type=int, default=300)
    parser.add_argument("--seed", type=int, default=7000)
    options = parser.parse_args()
    {"speed": measure_speed, "chance": measure_false_positives}[options.study](options)


if __name__ == "__main__":
    import scipy.linalg  # noqa: F401  (loads SciPy's own BLAS, so that the limit reaches it)

    with threadpool_limits(1):
        main()
