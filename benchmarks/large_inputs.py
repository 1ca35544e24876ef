"""Time a thousand per-sample files against pandas, and measure the memory of a pseudobulk report.

Usage: python benchmarks/large_inputs.py DIRECTORY. The inputs, about 2 GB, are written there once.
"""

import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import psutil
import scipy.sparse

from rankpick import load

GENE_COUNT, CELLS_PER_LIBRARY, READS_PER_CELL = 20_000, 1000, 700
GENES = [f"ENSG{number:011d}" for number in range(GENE_COUNT)]
RESPONSES = {"B": 0.2, "CD4 T": 0, "CD8 T": 0, "CD14 Mono": 1, "CD16 Mono": 0.9, "NK": 0, "DC": 0.6, "Treg": 0}
PARAMS = """\
data: {path: cells.h5ad, modes: [gene, donor, cell_type], aggregate: sum, min_cells: 10}
preprocess: {transform: log2cpm, top_features: 2000, center: across_samples}
jobs: 1
"""


def write_quantifications(rng):
    """Write a Salmon file for each of 250 subjects at 4 days."""
    table = pd.DataFrame({"Name": GENES, "Length": 1500, "EffectiveLength": 1300.5})
    for index in range(1000):
        path = Path(f"q/S{index // 4}_d{index % 4}/quant.sf")
        path.parent.mkdir(parents=True)
        counts = rng.negative_binomial(0.5, 0.005, GENE_COUNT).astype(float)
        table.assign(TPM=rng.gamma(0.3, 99, GENE_COUNT).round(6), NumReads=counts).to_csv(path, sep="\t", index=False)


def write_cells(rng):
    """Write 25 donors × 8 cell types × 1,000 cells, with 300 genes that respond to a disease in some cell types."""
    baseline, offsets = rng.normal(0, 1.5, GENE_COUNT), rng.normal(0, 0.5, (len(RESPONSES), GENE_COUNT))
    is_member = np.isin(np.arange(GENE_COUNT), np.argsort(-baseline)[200:500])
    blocks, rows = [], []
    for donor in range(25):
        score = donor % 2 + rng.normal(0, 0.25)
        for offset, (cell_type, response) in zip(offsets, RESPONSES.items(), strict=True):
            rates = np.exp(baseline + offset + score * response * is_member)
            reads = np.repeat(
                np.arange(GENE_COUNT, dtype="i4"),
                rng.multinomial(CELLS_PER_LIBRARY * READS_PER_CELL, rates / rates.sum()),
            )
            starts = np.arange(CELLS_PER_LIBRARY + 1, dtype="i4") * READS_PER_CELL
            block = scipy.sparse.csr_matrix(
                (np.ones(len(reads), "f4"), rng.permutation(reads), starts), (CELLS_PER_LIBRARY, GENE_COUNT)
            )
            block.sum_duplicates()
            blocks.append(block)
            rows += [(f"D{donor}", cell_type, ["healthy", "lupus"][donor % 2])] * CELLS_PER_LIBRARY
    order = rng.permutation(len(rows))
    cells = pd.DataFrame(rows, columns=["donor", "cell_type", "disease"]).rename(index=str).iloc[order]
    anndata.AnnData(scipy.sparse.vstack(blocks, "csr")[order], cells, pd.DataFrame(index=GENES)).write_h5ad(
        "cells.h5ad"
    )


def measure_peak_memory(*arguments):
    """Return the largest summed RSS, in GB, of a Python process and its descendants, sampled at 10 Hz."""
    process, peak = psutil.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL), 0
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(member.memory_info().rss for member in [process, *process.children(recursive=True)]))
        time.sleep(0.1)
    if process.returncode:
        raise SystemExit(f"{arguments} exited with status {process.returncode}")
    return peak / 1e9


def read_with_pandas():
    return pd.concat([pd.read_csv(path, sep="\t", index_col=0)["NumReads"] for path in Path("q").glob("*/*")], axis=1)


def read_with_rankpick():
    keys = {"modes": ["gene", "subject", "day"], "columns": r"(?P<subject>S\d+)_d(?P<day>\d+)", "value": "NumReads"}
    return load("q/*/quant.sf", preprocess={"transform": "none"}, **keys)


def main():
    Path(sys.argv[1]).mkdir(exist_ok=True)
    os.chdir(sys.argv[1])
    for name, write in (("q", write_quantifications), ("cells.h5ad", write_cells)):
        if not Path(name).exists():
            write(np.random.default_rng(0))
    for read in (read_with_pandas, read_with_rankpick):
        start, cpu_start = time.perf_counter(), time.process_time()
        read()
        print(f"{read.__name__}: {time.perf_counter() - start:.1f} s, {time.process_time() - cpu_start:.1f} CPU s")
    Path("pseudobulk.yml").write_text(PARAMS)
    print(f"anndata.read_h5ad: {measure_peak_memory('-c', 'import anndata; anndata.read_h5ad("cells.h5ad")'):.2f} GB")
    print(f"rankpick run: {measure_peak_memory('-m', 'rankpick', 'run', 'pseudobulk.yml'):.2f} GB")


if __name__ == "__main__":
    main()
