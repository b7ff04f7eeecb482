"""What the `data` question does inside the ranks."""
