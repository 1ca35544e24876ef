"""One fit of MOFA2, the peer for designed studies. Needs `pip install mofapy2`."""

import io
import time
import warnings
from contextlib import redirect_stdout

import numpy as np

MIN_VARIANCE_SHARE = 0.02  # a factor counts in a view if it explains this much


def fit_mofa(views, seed=0):
    """Fit ten factors with mofapy2's defaults to centered samples × features matrices, with NaN for missing cells.

    Returns the scores (samples × factors), each view's loadings (features × factors), whether each factor counts in
    each view (views × factors), and the CPU seconds.
    """
    from mofapy2.run.entry_point import entry_point

    start = time.process_time()
    with redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        entry = entry_point()
        entry.set_data_options(scale_views=len(views) > 1)
        entry.set_data_matrix([[view.copy()] for view in views], likelihoods=["gaussian"] * len(views))
        entry.set_model_options(factors=10)
        entry.set_train_options(seed=seed + 1, quiet=True)
        entry.build()
        entry.run()
    seconds = time.process_time() - start
    shares = np.array(entry.model.calculate_variance_explained()[0])
    scores, loadings = (entry.model.nodes[name].getExpectation() for name in "ZW")
    return scores, loadings, shares >= MIN_VARIANCE_SHARE, seconds
