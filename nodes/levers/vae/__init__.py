"""Dyno Fast VAE: the stock network, with quicker layers hooked in for the length of a call."""
