"""Real servers for tests: Prometheus, VictoriaMetrics and a Kubernetes control plane, all on loopback."""
