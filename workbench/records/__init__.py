"""Plain records of what happened in a run. Nothing here imports MLX or Jupyter."""
