"""The panels. Python turns records into plain state, and the modules in static/ draw it."""
