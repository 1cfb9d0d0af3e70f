"""Readers of images, audio and tables, and the downloads that the recipes use by default."""
