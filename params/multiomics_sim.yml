# Three simulated data types on the same 24 subjects, from scripts/write_multiomics_example.py. Nothing was measured.
# Planted: a response to treatment in genes and metabolites, a level that follows body mass index in genes and
# proteins, and a late change in metabolites alone.
title: Simulated multi-omics study
blocks:
  genes:
    data: {path: params/multiomics_sim/genes.csv, layout: samples, modes: [gene, subject, day]}
    preprocess: {transform: vst}
  metabolites:  # four subjects are absent
    data: {path: params/multiomics_sim/metabolites.csv, layout: samples, modes: [metabolite, subject, day]}
    preprocess: {transform: log1p}
  proteins:  # measured once, so a matrix
    data: {path: params/multiomics_sim/proteins.csv, layout: samples, modes: [protein, subject]}
    preprocess: {transform: log1p}
preprocess: {center: true}  # the default of every block
metadata: params/multiomics_sim/subjects.csv
