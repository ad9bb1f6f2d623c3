"""Editing a joint graph as planned. Nothing here decides anything."""
