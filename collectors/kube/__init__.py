"""Reads the Kubernetes API server."""
