"""What the `scaling` question does inside the ranks."""
