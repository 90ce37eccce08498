"""Dyno Layer Bench, Dyno Capture and Dyno Replay."""
