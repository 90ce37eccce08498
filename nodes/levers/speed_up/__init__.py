"""Dyno Speed Up: the levers that pay on this machine, at a chosen quality."""
