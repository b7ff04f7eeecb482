"""The cache that outlasts a launch, so that what a script downloads is downloaded once.

It holds each file under the absolute path at which the script put it. A later launch sees it there, through a link
in its layer, unless a real file has that name by then.
"""

import os
import shutil
from collections.abc import Iterable, Iterator, Mapping

from instep.check.sandbox.plan import SandboxPlan, is_within


def location() -> str:
    return os.path.realpath(os.path.join(_caches(), "instep", "downloads-1"))


def restore(plan: SandboxPlan, folder: str = "/") -> None:
    if not os.path.isdir(plan.downloads + folder):
        return
    for name in os.listdir(plan.downloads + folder):
        path = os.path.join(folder, name)
        if not os.path.lexists(path):
            os.makedirs(os.path.dirname(plan.in_layer(path)), exist_ok=True)
            os.symlink(plan.downloads + path, plan.in_layer(path))
        elif os.path.isdir(path) and not os.path.islink(path):
            restore(plan, path)


def keep(plan: SandboxPlan, fetched: Iterable[str], variables: Mapping[str, str] = os.environ) -> None:
    """Copy the hubs' new files, and the `fetched` ones, out of the layer."""
    for wanted in {path.removeprefix(plan.downloads) for path in (*hubs(variables), *fetched)}:
        for prefix in "", plan.downloads:  # the second is for what was written through one of our links
            upper = plan.view + plan.upper_for(prefix + wanted)
            for source in _files(upper + prefix, wanted):
                _store(source, plan.downloads + source.removeprefix(upper + prefix))


def _caches(variables: Mapping[str, str] = os.environ) -> str:
    return variables.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")


def hubs(variables: Mapping[str, str] = os.environ) -> list[str]:
    hugging_face = variables.get("HF_HOME") or os.path.join(_caches(variables), "huggingface")
    torch = variables.get("TORCH_HOME") or os.path.join(_caches(variables), "torch")
    folders = [variables.get("HF_HUB_CACHE") or os.path.join(hugging_face, "hub"), os.path.join(torch, "hub")]
    return [os.path.realpath(os.path.expanduser(folder)) for folder in folders]


def _files(upper: str, wanted: str) -> Iterator[str]:
    """Never through a link, which from here would lead to real files."""
    parents = [upper + wanted[:end] for end, character in enumerate(wanted) if end and character == "/"]
    if any(map(os.path.islink, parents)):
        return
    if os.path.islink(upper + wanted) or os.path.isfile(upper + wanted):
        yield upper + wanted
    else:
        for folder, _, names in os.walk(upper + wanted):
            yield from (os.path.join(folder, name) for name in names)


def _store(source: str, target: str) -> None:
    is_link = os.path.islink(source)
    if (is_link and os.path.isabs(os.readlink(source))) or not (is_link or os.path.isfile(source)):
        return  # one of our own links, or the overlay's mark for a deleted file
    if not is_within(os.path.realpath(os.path.dirname(target)), location()):
        return
    os.makedirs(location(), mode=0o700, exist_ok=True)
    os.makedirs(os.path.dirname(target), exist_ok=True)
    partial = f"{target}.{os.getpid()}.partial"
    shutil.copy(source, partial, follow_symlinks=False)
    os.replace(partial, target)
