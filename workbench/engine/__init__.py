"""Devices, placement, fallback and the training loop."""
