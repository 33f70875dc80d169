"""What was measured, in the one form that the cluster, files, the store and the demo all give."""
