"""The guard's probes: branches, collectives, backward passes and replicas."""
