"""From the settings to a source of usage: a cluster or files, over a window."""
