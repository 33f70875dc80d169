"""Tests, the real servers they run against, and the synthetic telemetry they load."""
