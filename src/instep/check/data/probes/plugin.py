"""The probes that the `data` question has in every launch."""

from instep.check.data.probes import cycling, freeze_augmentation, results, sample_digests, sequence_slices
from instep.check.launch.launch_config import LaunchConfig


def install(config: LaunchConfig) -> None:
    results.ResultProbe().install()
    if config.variation.frozen_draws:
        freeze_augmentation.FrozenAugmentation(config.variation.frozen_draws).install()
    if config.audited:
        sample_digests.SampleDigestProbe().install()
        sequence_slices.SequenceSliceProbe().install()
        cycling.CyclingProbe().install()
