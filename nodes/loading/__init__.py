"""From a model file to a network of packed layers."""
