"""Diagnoses each layer's health from a sampled step. A false alarm costs more than a miss."""
