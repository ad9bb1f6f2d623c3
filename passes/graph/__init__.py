"""Reading a joint graph, and tracing new code into it."""
