"""Graph passes: find, plan and rewrite a joint graph, and rewrite a traced module."""
