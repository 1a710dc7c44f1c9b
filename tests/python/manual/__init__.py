"""Runs the code that the manual shows, taken from its pages."""
