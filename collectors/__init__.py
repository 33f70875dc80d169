"""Reads the outside world and returns models. Never changes a cluster."""
