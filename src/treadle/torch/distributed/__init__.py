"""Training on several processes, through `torch.distributed`."""
