"""What runs inside the ranks and the reference of a model-parallel comparison."""
