"""The rules that decide which device an op gets."""
