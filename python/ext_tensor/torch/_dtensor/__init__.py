"""Runs any op on DTensors, from its declaration alone. docs/distributed.md has the rules.

axes.py    finds the directions along which a call can be cut into independent parts
plan.py    chooses one of those for each dim of the device mesh
kernel.py  redistributes the inputs, calls the op on this rank's parts, and wraps the results
"""
