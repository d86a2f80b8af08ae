"""What the adapters for PyTorch, Grain and Ray have in common."""
