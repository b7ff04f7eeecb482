"""What observes PyTorch and the user's code, for every feature."""
