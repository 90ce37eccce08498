"""Dyno Doctor."""
