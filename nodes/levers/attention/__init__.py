"""Dyno Attention."""
