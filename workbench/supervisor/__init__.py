"""Runs a script or a function in a child process, and goes on with it after a crash."""
