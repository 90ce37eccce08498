"""Passes over memory that Inductor cannot merge by itself, merged before it sees a block's graph."""
