"""The rules that turn measured usage into sizes. Pure: no clock, no files, no network."""
