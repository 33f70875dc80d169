"""Every decision about changing a cluster, as a pure function from a view of it to the next step."""
