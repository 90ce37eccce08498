"""Keeps traced blocks on disk, so that a restart neither traces them again nor has to import the compiler."""
