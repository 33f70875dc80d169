"""Starts the dashboard as a process of its own. Nothing here imports it."""
