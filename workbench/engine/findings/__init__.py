"""Mistakes that are noticed during a run."""
