"""Sizes on earlier history and scores on later history, for our models and for the peers' rules."""
