"""Tools that look at a model under a policy, and leave it as it was."""
