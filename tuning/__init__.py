"""The one search for a workflow's quickest settings, with its limits and its checkpoint."""
