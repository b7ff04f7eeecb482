"""The probes of `instep run --record`."""
