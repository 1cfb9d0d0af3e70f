"""Compiling a step, running it and undoing it."""
