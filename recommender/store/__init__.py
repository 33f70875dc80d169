"""The folder that keeps history and reports. docs/history.md gives its format."""
