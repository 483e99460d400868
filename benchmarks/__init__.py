"""Scops beside its peers and the card's limits: `python -m benchmarks --help`."""
