"""What several questions read from a launch's events."""
