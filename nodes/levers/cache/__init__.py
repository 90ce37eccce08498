"""Dyno Cache."""
