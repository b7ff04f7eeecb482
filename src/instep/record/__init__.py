"""`instep run --record` and `instep diff`."""
