"""Finds any network's blocks and their streams, and hooks their calls."""
