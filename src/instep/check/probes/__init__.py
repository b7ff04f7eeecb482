"""The probes that several questions share."""
