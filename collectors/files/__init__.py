"""Reads usage from CSV files: text, then cells, then typed columns, then series, then workloads."""
