"""The CPU, the GPU and the stand-in for a GPU."""
