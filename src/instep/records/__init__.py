"""What probes write and analyses read."""
