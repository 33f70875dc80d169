"""Tells the owners of workloads what they should do, once."""
