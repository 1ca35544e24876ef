# Writes the counts and the answers that test_preprocessing.py compares with. From this folder:
#   Rscript deseq2_reference.R
suppressMessages(library(DESeq2))

set.seed(1)
means <- exp(rnorm(1400, 4, 2))
depths <- exp(rnorm(8, 0, 0.4))
counts <- matrix(rnbinom(1400 * 8, mu = outer(means, depths), size = 1 / (0.1 + 3 / means)), 1400)
mode(counts) <- "integer"
write.table(counts, gzfile("deseq2_counts.txt.gz"), row.names = FALSE, col.names = FALSE)

sparse <- counts
sparse[cbind(1:1400, 0:1399 %% 8 + 1)] <- 0L
design <- DESeqDataSetFromMatrix(sparse, data.frame(row.names = 1:8), ~1)
few <- DESeqDataSetFromMatrix(counts[rowSums(counts) > 0, ][1:200, ], data.frame(row.names = 1:8), ~1)
few <- estimateDispersionsFit(estimateDispersionsGeneEst(estimateSizeFactors(few)))
answers <- list(
  dispersions = mcols(few)$dispGeneEst,
  trend = attr(dispersionFunction(few), "coefficients"),
  size_factors = estimateSizeFactorsForMatrix(counts),
  sparse_size_factors = sizeFactors(estimateSizeFactors(design, type = "poscounts")),
  vst_1400 = t(vst(counts)[1:12, ]),
  vst_200 = t(varianceStabilizingTransformation(counts[1:200, ])[1:12, ])
)
lines <- sprintf('"%s": [%s]', names(answers), sapply(answers, function(x) toString(sprintf("%.10g", x))))
version <- sprintf('"DESeq2": "%s"', packageVersion("DESeq2"))
writeLines(paste0("{", paste(c(version, lines), collapse = ",\n"), "}"), "deseq2_reference.json")
