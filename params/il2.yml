# Four modes, with missing cells: how 8 cell types respond to 13 IL-2 variants over time and dose.
# Data: Orcutt-Jahns et al. 2021, as distributed with TensorLy.
title: Responses to IL-2 variants
data:
  example: il2
