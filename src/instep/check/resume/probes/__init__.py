"""What the `resume` question installs in the processes of a launch."""
