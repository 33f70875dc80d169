"""The annotations by which an owner opts a workload out of advice, or in to automatic changes."""

IGNORE_ANNOTATION = "gpu-rightsizer/ignore"
APPLY_ANNOTATION = "gpu-rightsizer/apply"
