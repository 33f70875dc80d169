"""The only code that writes to a cluster: `recommend apply` and `recommend undo`."""
