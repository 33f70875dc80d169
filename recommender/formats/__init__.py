"""A Report as text: one module for each format."""
