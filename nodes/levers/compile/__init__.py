"""Dyno Compile."""
