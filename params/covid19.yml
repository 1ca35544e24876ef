# Antibody responses to SARS-CoV-2 in 438 serum samples, grouped by disease state.
# Data: Zohar et al. 2020 and Tan et al. 2021, as distributed with TensorLy.
title: COVID-19 serology
data:
  example: covid19
