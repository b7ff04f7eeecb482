"""The probes that the `rng` question has in every launch."""

from instep.check.launch.launch_config import LaunchConfig
from instep.check.rng.probes import draw_events, seeding, stale_seeds, unseeded_draws


def install(config: LaunchConfig) -> None:
    seeding.SeedingProbe().install()
    draw_events.DrawEventProbe().install()
    unseeded_draws.UnseededDraws(config.variation.varied).install()
    if config.audited:
        stale_seeds.StaleSeedProbe().install()
