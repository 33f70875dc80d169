"""Gives nodes the MIG layouts of a plan, and takes them back."""
