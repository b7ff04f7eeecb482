"""What the `rng` question does inside the ranks."""
