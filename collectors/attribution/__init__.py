"""Joins what Prometheus and the API server each know into workloads: device to pod to top owner."""
