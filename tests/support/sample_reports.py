"""Built reports, for the renderers' tests."""

import random

from instep.report import Finding, LayerError, Location, Mark, NotChecked, Report, Track
from instep.report.sample_map import ProcessEpoch

MARKUP = "<script>document.title='run'</script><img src=x onerror=alert(1)>\"'&amp; [bold red] {{ 7*7 }} \x1b[2J\u202e"


def everything(ranks=4, layers=6):
    """Each kind of picture. Rank 1 went its own way, and the last two ranks share samples."""
    shared = [Mark("all_reduce", note="float32[64]"), Mark("step 6", "step")]
    went_on = [Mark("True", "branch", "if valid.any():"), Mark("all_reduce", "wait", "float32[64], at model.py:12")]
    left_out = [Mark("False", "branch", "if valid.any():"), Mark("all_reduce", "wait", "float32[1121], DDP's bucket")]
    tracks = [Track([rank], shared, left_out if rank == 1 else went_on) for rank in range(ranks)]
    branch = Location("model.py", 78, "False on rank 1", "    if valid.any():", (7, 18), ("def f(x):",), ("    x = 1",))
    hang = Finding(kind="hang", slug="skipped-backward", message="rank 1 skipped part of the backward pass", ranks=[1])
    hang.step, hang.locations, hang.tracks, hang.details, hang.fix = 7, [branch], tracks, ["a `detail`"], "drop it"
    errors = [LayerError(f"blocks.{i}.attention", 1e-7 * (1 + i % 5), 1e-16 * (i % 7)) for i in range(layers)]
    errors[layers // 2] = LayerError("guilty.norm", 3e-2, 3e-2)
    scaling = Finding(kind="scaling", slug="local-mean", message="another update", layers=errors)
    ids = random.Random(0).sample(range(10**9), ranks * 48)
    lanes = [
        ProcessEpoch(rank, worker, 0, "train", 500, ids[start : start + 24], [2 * rank + worker])
        for rank in range(ranks)
        for worker in range(2)
        for start in [min(rank, ranks - 2) * 48 + worker * 24]
    ]
    unsure = [NotChecked("unrepeatable", "the second run timed out")]
    return Report(
        command="check", subject="train.py", findings=[hang, scaling], passed=["drift"], not_checked=unsure, seen=lanes
    )


def saying(text):
    """A report with this text in every place that can hold the user's."""
    mark = Mark(text, "branch", text)
    finding = Finding(kind="hang", slug=text, message=f"{text} `{text}`", fix=text, details=[text, f"  {text}"])
    finding.locations = [Location(text, 2, text, text, (1, 9), (text,), (text,))]
    finding.tracks, finding.layers = [Track([0], [mark], [mark], text)], [LayerError(text, 1.0, None)]
    report = Report(command=text, subject=text, findings=[finding], remarks=[text], traceback=text, passed=["data"])
    report.not_checked, report.examined, report.not_applicable = (
        [NotChecked("rng", text)],
        {"data": text},
        {"drift": text},
    )
    return report
