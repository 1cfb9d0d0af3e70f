"""All that depends on MLX's internals. It imports nothing, so `installation` loads without MLX."""
