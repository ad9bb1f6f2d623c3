"""The `torch.compile` backend, and its counterpart for `functorch.compile`."""
