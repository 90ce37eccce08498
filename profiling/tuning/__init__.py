"""Tunes a whole workflow: reads its graph, searches through a queue, and edits it. It never imports torch."""
