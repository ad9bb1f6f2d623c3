"""The pass behind `apply`, for modules traced with `torch.fx` or `torch.export`."""
