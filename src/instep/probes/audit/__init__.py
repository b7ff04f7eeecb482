"""The probes of `check`. Unlike the guard's they also steer: they shorten the job and hold chance still."""
