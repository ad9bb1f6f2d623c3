"""Finding layers and blocks in a joint graph. Nothing here edits it."""
