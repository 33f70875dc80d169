"""Kubernetes' own rules, over raw JSON. Nothing here knows a report."""
