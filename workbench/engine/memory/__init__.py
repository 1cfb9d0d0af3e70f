"""Keeps each step under a limit on memory, which it weighs the step against before it runs."""
