"""Usage as a file gives it, one sample at a time, and the way to and from 15-minute buckets."""
