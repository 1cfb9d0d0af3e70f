# A Bayesian network on UCI Wine, from R. From the project's folder, after `make lab` or `make test`:
#
#   RETICULATE_PYTHON=.venv/bin/python Rscript examples/bayesian.R

library(reticulate)

wb <- import("workbench")
bayesian <- import("workbench.recipes.bayesian")
tables <- import("workbench.recipes.data.tables")

# Any numeric matrix will do. This file comes with mlxtend, and its first column is the alcohol.
folder <- dirname(import("mlxtend")$`__file__`)
csv <- file.path(folder, "data", "data", "wine.csv")
wine <- as.matrix(read.csv(csv, header = FALSE))[, 1:13]

# A recent reticulate takes the matrix as it is. Debian 12's cannot convert to NumPy 2 by itself.
values <- import("numpy")$reshape(as.vector(wine), dim(wine), order = "F")
data <- bayesian$split(tables$Table("UCI Wine", colnames(wine), values), target = 1)
x <- data$train$x
y <- data$train$y

# With no GPU, a stand-in that refuses what Metal refuses plays its part.
gpu <- if (wb$has_gpu()) NULL else wb$SimulatedGPU()
trainer <- bayesian$make_trainer(data, steps = 400, gpu = gpu, runs_dir = NULL)
devices <- function() {
  unique(sapply(import_builtins()$list(trainer$plan()$ops), function(op) op$device))
}

# R's 32 is a double. Whole doubles are accepted wherever an integer is meant.
run <- trainer$fit(x, y, steps = 200, batch_size = 32, verbose = FALSE)
cat("Trained on:", devices(), if (!is.null(gpu)) "(simulated)", "\n")

# Change device with no restart. The weights and the optimizer's state carry over.
trainer$place("*", "cpu")
run <- trainer$fit(x, y, steps = 200, batch_size = 32, verbose = FALSE)
cat("Trained on:", devices(), "\n")

# An error in the engine is an ordinary R condition, and the session lives on.
strict <- bayesian$make_trainer(
  data,
  gpu = wb$SimulatedGPU(refuse = list(tril = "eval")), fallback = "error", runs_dir = NULL
)
tryCatch(
  strict$fit(x, y, steps = 1, verbose = FALSE),
  error = function(condition) cat("Caught:", conditionMessage(condition), "\n")
)

# A segmentation fault would take R with it, so this trains in a supervised process.
survivor <- wb$launch(
  bayesian$train, csv,
  target = 1L, steps = 20L, gpu = wb$SimulatedGPU(refuse = list(tril = "crash"))
)
while (survivor$status == "running") Sys.sleep(0.1)
for (row in import_builtins()$list(survivor$fallbacks)) {
  cat("Survived:", row$kind, "of", row$op, "and", survivor$status, "on the", row$to_device, "\n")
}

figures <- bayesian$score(trainer, data)
cat(sprintf("%s: %.3f\n", names(figures), unlist(figures)), sep = "")
