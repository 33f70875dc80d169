"""Checks on the advice and on its inputs: the back-test and `doctor`."""
