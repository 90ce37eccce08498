"""Quantises a model."""
