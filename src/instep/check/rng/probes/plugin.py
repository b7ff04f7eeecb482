"""The probes that the `rng` question has in every launch."""

from instep.check.launch.launch_config import LaunchConfig
from instep.check.rng.probes import randomness, seeding


def install(config: LaunchConfig) -> None:
    seeding.install()
    randomness.install()
