"""What a container's program was told about its memory, CPUs and GPU, or works out from its container."""
