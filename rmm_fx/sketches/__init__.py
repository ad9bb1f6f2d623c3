"""Each sketch, written once as plain tensor code."""
