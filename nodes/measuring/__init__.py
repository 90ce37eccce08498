"""The nodes that measure."""
