"""The probes that the `unrepeatable` question has in every launch."""

from instep.check.launch.launch_config import LaunchConfig
from instep.check.unrepeatable.probes import nondeterministic_ops, threads


def install(config: LaunchConfig) -> None:
    threads.ThreadProbe().install()
    if config.audited:
        nondeterministic_ops.NondeterministicOpsProbe().install()
