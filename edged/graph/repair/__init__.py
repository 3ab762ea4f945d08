"""Mends what is certain in a model and refuses what is not. Each rule has a file; `rules` puts them in order."""
