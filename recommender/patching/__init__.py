"""Writes advised sizes into users' manifests, and leaves every other byte as it was."""
