"""`vst` beside DESeq2's, on a features × libraries table of counts: python benchmarks/deseq2.py COUNTS.csv

It needs Rscript with DESeq2. The counts are rounded, since DESeq2 takes only integers.
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from rankpick import load
from rankpick.preprocessing.transforms import compute_size_factors

R_SCRIPT = """
suppressMessages(library(DESeq2))
counts <- as.matrix(read.table("counts.txt"))
write.table(rbind(estimateSizeFactorsForMatrix(counts), vst(counts)), "out.txt", row.names = FALSE, col.names = FALSE)
"""

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", type=Path, help="with an even number of libraries")
    counts = pd.read_csv(parser.parse_args().counts, index_col=0).to_numpy(float).round()
    with tempfile.TemporaryDirectory() as directory:
        np.savetxt(Path(directory, "counts.txt"), counts, "%d")
        subprocess.run(["Rscript", "-e", R_SCRIPT], cwd=directory, check=True)
        factors, *expected = np.loadtxt(Path(directory, "out.txt"))
    start = time.perf_counter()
    values = load(counts.reshape(len(counts), -1, 2), preprocess={"transform": "vst"}).values
    print(f"{len(counts):,} × {counts.shape[1]} in {time.perf_counter() - start:.2f} s")
    reference = np.log(np.where(counts > 0, counts, np.nan)).mean(axis=1)
    print(f"Size factors agree to {np.abs(compute_size_factors(counts, reference) / factors - 1).max():.0e}")
    print(f"Largest difference from vst: {np.abs(values.reshape(counts.shape) - expected).max():.3f}")
