"""Reads usage and pod facts from Prometheus or a compatible store."""
