apiVersion: v2
name: gpu-rightsizer
description: Sizes GPUs, MIG slices, CPU and memory for Kubernetes workloads from their measured use
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.27.0-0"
