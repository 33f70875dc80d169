"""What a size costs, what the advice saves, and whether the cluster would admit it."""
