"""The engine, which takes the steps that `models.actions` decides on. No other code changes a workload."""
