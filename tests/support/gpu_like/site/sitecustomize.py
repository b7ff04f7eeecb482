"""Installs the GPU-like mode in each process of a job but its launcher, before instep's probes."""

import os
import sys

import wrapt


def _install(torch):
    sys.path.append(os.path.normpath(os.path.join(__file__, "../../../..")))
    from support import gpu_like

    gpu_like.install(int(os.environ.get("WORLD_SIZE", 2)))
    sys.path.pop()


if not {"instep", "torch.distributed.run"} & {os.path.basename(word) for word in sys.orig_argv[:3]}:
    wrapt.register_post_import_hook(_install, "torch")
    hooks = wrapt.importer._post_import_hooks["torch"]
    hooks.insert(0, hooks.pop())
