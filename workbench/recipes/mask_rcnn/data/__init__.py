"""Annotated images: generated or read from disk, and turned into batches of fixed shape."""
