"""A JupyterLab workbench for training MLX models on the Apple GPU."""
