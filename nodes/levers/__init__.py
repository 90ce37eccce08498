"""Compile, attention and cache."""
