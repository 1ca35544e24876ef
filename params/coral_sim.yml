# A simulated study of three coral species with five planted gene modules and a few lost samples.
title: Simulated coral study
data:
  example: coral_sim  # for your own data, see docs/data.md
cv: groups  # leave one species out
sparse_modes: [gene, time]
nonneg_modes: [gene]
se: paired  # three folds differ more than the ranks do, so compare the ranks fold by fold
