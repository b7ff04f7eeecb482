"""What the `unrepeatable` question does inside the ranks."""
