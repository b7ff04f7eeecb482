"""Shows reports."""
