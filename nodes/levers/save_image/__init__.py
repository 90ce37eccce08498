"""Dyno Save Image: the stock node's files, written quickly."""
