import os
import subprocess
import sys

FITS = """
import numpy as np, rankpick
from rankpick.datasets import make_coral_like
tensor = make_coral_like(700, 4, rank=2).dataset.values
for lambdas in ([1, 0, 0], [0, 0, 0], [1, 0, 1]):
    print(rankpick.SparseCP(3, lambdas, [2], random_state=0).fit(tensor).loss_)
rng = np.random.default_rng(0)
for shape in ((200, 30), (40, 300)):
    print(rankpick.pls_cv(rng.random(shape), rng.random((shape[0], 2))).rmsep.tolist())
"""


def test_cached_kernels_are_bit_identical_to_freshly_compiled(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    first = subprocess.check_output([sys.executable, "-c", FITS], env=environment, text=True)
    assert list(tmp_path.rglob("*.nbi"))
    second = subprocess.check_output([sys.executable, "-c", FITS], env=environment, text=True)
    assert [a == b for a, b in zip(first.splitlines(), second.splitlines(), strict=True)] == [True] * 5
