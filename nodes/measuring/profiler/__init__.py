"""Dyno Profiler and Dyno Report."""
