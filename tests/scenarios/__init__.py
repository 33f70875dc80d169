"""Synthetic telemetry and manifests, shaped as real exporters and users write them."""
