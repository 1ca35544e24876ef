"""One timed fit by another library. solver.py runs this, under barnacle's own Python where needed.

Reads a JSON request from its argument, and prints a JSON reply. Imports nothing from rankpick.
"""

import json
import sys
import time
import warnings

import numpy as np
import tensorly as tl
from tensorly import decomposition


def fit_barnacle(tensor, rank, lambdas, nonneg, seed, iterations):
    from barnacle import SparseCP

    model = SparseCP(rank, lambdas, nonneg or None, tol=1e-5, n_iter_max=iterations or 10_000, random_state=seed)
    return model.fit_transform(tensor, threads=1), len(model.loss_)


def fit_tensorly(function, tensor, rank, seed, iterations, **options):
    cp, errors = function(
        tensor, rank, n_iter_max=iterations or 1000, init="random", random_state=seed, return_errors=True, **options
    )
    return cp, len(errors)


def fit_parafac(tensor, rank, lambdas, nonneg, seed, iterations):
    mask = ~np.isnan(tensor) if np.isnan(tensor).any() else None
    options = {"mask": mask, "linesearch": mask is None}
    return fit_tensorly(decomposition.parafac, np.nan_to_num(tensor), rank, seed, iterations, **options)


def fit_non_negative_parafac_hals(tensor, rank, lambdas, nonneg, seed, iterations):
    return fit_tensorly(decomposition.non_negative_parafac_hals, tensor, rank, seed, iterations, nn_modes=set(nonneg))


def fit_constrained_parafac(tensor, rank, lambdas, nonneg, seed, iterations):
    constraint = dict.fromkeys(nonneg, True)
    return fit_tensorly(decomposition.constrained_parafac, tensor, rank, seed, iterations, non_negative=constraint)


def fit_ncp_hals(tensor, rank, lambdas, nonneg, seed, iterations):
    import tensortools

    signed_modes = [mode for mode in range(tensor.ndim) if mode not in nonneg]
    result = tensortools.ncp_hals(
        tensor, rank, negative_modes=signed_modes, random_state=seed, max_iter=iterations or 1000, verbose=False
    )
    return (np.ones(rank), list(result.factors)), result.iterations


def measure_fit(fit, *arguments):
    started = time.perf_counter()
    return *fit(*arguments), time.perf_counter() - started


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    request = json.loads(sys.argv[1])
    tensor, fit = np.load(request["tensor"]), globals()[f"fit_{request['peer']}"]
    arguments = (request["rank"], request["lambdas"], request["nonneg"], request["seed"])
    fit(tensor[:20], *arguments, 2)  # imports and compilation are not the peer's fitting time
    max_iterations = None
    if request["timeout"]:
        _, probe_iterations, seconds = measure_fit(fit, tensor, *arguments, 3)
        if (iterations_in_budget := max(3, int(request["timeout"] * probe_iterations / seconds))) < 1000:
            max_iterations = iterations_in_budget
    runs = [measure_fit(fit, tensor, *arguments, max_iterations)]
    while sum(run[-1] for run in runs) < 0.5:  # repeat short fits, and take the median
        runs.append(measure_fit(fit, tensor, *arguments, max_iterations))
    cp, iterations, seconds = sorted(runs, key=lambda run: run[-1])[len(runs) // 2]
    penalty = sum(lam * np.abs(factor).sum() for lam, factor in zip(request["lambdas"], cp[1], strict=True))
    objective = float(np.nansum((tensor - tl.cp_to_tensor(cp)) ** 2) + penalty)
    stopped = iterations >= (max_iterations or (10_000 if fit is fit_barnacle else 1000))
    print(json.dumps({"seconds": seconds, "objective": objective, "stopped": bool(stopped)}))
