"""`instep check`: decides which launches of a script to make, and turns them into a report."""
