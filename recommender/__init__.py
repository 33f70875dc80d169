"""gpu-rightsizer. The command `recommend` and its JSON are the stable interface; modules are internal."""
