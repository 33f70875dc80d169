"""Chooses the sizes and the nodes that `reconcile` changes, where no person has named any."""
