"""The loader nodes: they identify a file's network and build it."""
