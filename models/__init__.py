"""Pure values and rules: no network, no clock, no printing, no user files."""
