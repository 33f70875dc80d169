"""Frees idle GPUs: warns the owner, waits, checks again, and stops the workload."""
