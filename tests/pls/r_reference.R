# Writes r_reference.json, the answers that test_pls_parity.py compares with. From this folder:
#   Rscript r_reference.R
library(pls)

# Park and Miller's generator is exact in doubles, so the test can draw the same numbers without a data file.
state <- 2024
draw <- function(rows, columns) {
  values <- replicate(rows * columns, (state <<- (16807 * state) %% 2147483647) / 2147483647 - 0.5)
  matrix(values, rows, columns, byrow = TRUE)
}
json <- function(x) {
  parts <- if (is.matrix(x)) apply(x, 1, json) else sprintf("%.13g", x)
  paste0("[", paste(parts, collapse = ", "), "]")
}

case <- function(name, n, p, responses, folds, type, scale) {
  state <<- 2024
  latent <- draw(n, 4)
  X <- latent %*% (draw(4, p) * c(8, 4, 2, 1)) + 0.3 * draw(n, p) + 5
  Y <- latent %*% draw(4, responses) + 0.1 * draw(n, responses)
  fit <- plsr(Y ~ X, ncomp = 6, method = "simpls", scale = scale, validation = "CV",
              segments = folds, segment.type = type)
  squares <- (fit$validation$pred - c(Y))^2
  fold_rmse <- t(sapply(fit$validation$segments, function(i) sqrt(apply(squares[i, , , drop = FALSE], 3, mean))))
  means <- colMeans(fold_rmse)
  best <- which.min(means)
  paste0(
    sprintf('"%s": {"n": %d, "p": %d, "responses": %d, "n_folds": %d, "fold_type": "%s", "scale": %s,\n',
            name, n, p, responses, folds, type, tolower(scale)),
    '  "one_se": ', min(which(means <= means[best] + sd(fold_rmse[, best]) / sqrt(folds))),
    ', "onesigma": ', if (responses == 1) selectNcomp(fit, "onesigma") else "null",
    ',\n  "rmsep": ', json(matrix(RMSEP(fit, "CV")$val, responses)),
    ',\n  "fold_rmse": ', json(fold_rmse),
    ',\n  "fitted": ', json(matrix(fitted(fit)[1:3, , 4], 3)), "}"
  )
}

cases <- c(
  case("wide", 33, 300, 1, 5, "consecutive", FALSE),
  case("wide_scaled", 33, 70, 1, 4, "interleaved", TRUE),
  case("tall", 150, 12, 1, 7, "consecutive", FALSE),
  case("leave_one_out", 14, 9, 1, 14, "consecutive", FALSE),
  case("three_responses", 41, 60, 3, 5, "interleaved", FALSE),
  case("more_responses_than_predictors", 90, 7, 9, 3, "consecutive", TRUE)
)
writeLines(c(sprintf('{"made_with": "R %s, pls %s", "cases": {', getRversion(), packageVersion("pls")),
             paste(cases, collapse = ",\n"), "}}"), "r_reference.json")
