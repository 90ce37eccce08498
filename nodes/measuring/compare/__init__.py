"""Dyno Compare, Dyno Tune and Dyno Preset."""
