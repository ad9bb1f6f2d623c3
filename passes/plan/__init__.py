"""Deciding what forward saves and how each gradient is computed. Nothing here edits a graph."""
