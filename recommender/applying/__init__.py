"""The only code that writes to a cluster: the engine that takes the steps which `models.actions` decides on."""
