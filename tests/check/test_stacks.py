"""The manual's table of stack against question: each row is produced here, and compared."""

from pathlib import Path

import pytest
from support import broken_probes, stacks
from support.checking import Asker

from instep.check import driver
from instep.report import KINDS

pytestmark = pytest.mark.slow

PAGE = Path(__file__).parents[2] / "docs" / "stacks.md"
ROWS = {
    "own loop, DDP": ("own_loop", "ddp"),
    "own loop, FSDP1 (nested, bf16)": ("own_loop", "fsdp1+nested+bf16"),
    "own loop, ZeRO-3 (CPU offload, bf16)": ("own_loop", "zero3+offload+bf16"),
    "Accelerate, FSDP2": ("with_accelerate", "fsdp2"),
    "Lightning, FSDP1": ("with_lightning", "fsdp1"),
    "TRL DPO with LoRA, DDP": ("with_trainers", "dpo+ddp"),
    "own loop, ZeRO-1 (FusedAdam, fp16)": ("own_loop", "zero1+fp16"),
    "Accelerate, ZeRO-2": ("with_accelerate", "zero2"),
    "Trainer, ZeRO-3": ("with_trainers", "trainer+zero3"),
    "TRL SFT with LoRA, FSDP2": ("with_trainers", "sft+fsdp2"),
    "TRL GRPO with LoRA, ZeRO-2": ("with_trainers", "grpo+zero2"),
}
# The questions for which a row plants a fault, where that is not all of them.
PLANTED = {
    "own loop, ZeRO-1 (FusedAdam, fp16)": ("hang", "drift", "data", "scaling"),
    "Accelerate, ZeRO-2": ("hang", "drift", "data", "scaling"),
    "Trainer, ZeRO-3": ("hang", "data", "scaling"),
    "TRL GRPO with LoRA, ZeRO-2": ("hang", "drift"),
    "TRL SFT with LoRA, FSDP2": ("hang", "data", "scaling"),
}
IN_CI = {"own loop, FSDP1 (nested, bf16)", "TRL DPO with LoRA, DDP"}
# For each script and planted fault, texts of which the first line of the finding must hold one.
_SHARED = {"hang": ['if fault == "hang"'], "drift": [".lerp_(", ".mul_(0.9)"], "unrepeatable": ["nn.Sequential("]}
BLAMED = {
    "own_loop": _SHARED | {"data": ["DistributedSampler("], "rng": ["manual_seed("], "scaling": ["cross_entropy("]},
    "with_accelerate": _SHARED | {"data": ["DataLoader("], "rng": ["set_seed("], "scaling": ["cross_entropy("]},
    "with_lightning": _SHARED
    | {
        "hang": ['if fault != "hang"'],
        "data": ["DataLoader("],
        "rng": ["seed_everything("],
        "scaling": ["cross_entropy("],
    },
    "with_trainers": _SHARED
    | {"unrepeatable": ["LlamaForCausalLM("], "rng": ["manual_seed("], "scaling": ["loss / "]}
    | {"data": ["held_out = collect(", ".train()"]},  # where a list was made is not known
}
_WATCHED = "hang", "drift"  # the first run answers these, so to skip them saves nothing


@pytest.fixture(scope="module")
def ask():
    frameworks = "lightning", "peft", "datasets", "transformers.trainer", "transformers.models.llama.modeling_llama"
    asker = Asker(*(f"import {name}" for name in (*frameworks, "torch._inductor.compile_fx")))
    yield asker
    asker.close()


def text_of(script):
    return Path(stacks.__file__).with_name(f"{script}.py").read_text()


def planted(ask, script, stack, question, questions):
    """The slug of the first finding, which must be of this question and at the planted line."""
    skipped = [each for each in questions if each != question and each not in _WATCHED]
    report = ask(text_of(script), stack, question, skip=skipped)
    first = next((each for each in report.findings if each.is_fault), None)
    assert first and first.kind == question, report
    assert any(text in first.locations[0].source for text in BLAMED[script][question]), first
    return first.slug


@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.ci] * (name in IN_CI)) for name in ROWS])
def test_a_row_of_the_table(ask, name):
    script, stack = ROWS[name]
    healthy = ask(text_of(script), stack, "none", skip=())
    assert healthy.exit_status == 0 and not healthy.warnings, healthy
    questions = sorted([*healthy.passed, *healthy.not_applicable], key=KINDS.index)
    cells = {each: "passes" if each in healthy.passed else "does not apply" for each in questions}
    for each in PLANTED.get(name, BLAMED[script]):
        if each in healthy.passed:
            cells[each] = f"`{planted(ask, script, stack, each, questions)}`"
    header, row = (f"| {' | '.join(each)} |" for each in (["Stack", *cells], [name, *cells.values()]))
    lines = PAGE.read_text().splitlines()
    assert header in lines and row in lines, f"docs/stacks.md should have:\n{header}\n{row}"


@pytest.mark.parametrize(
    ("stack", "advice"), [("fsdp1+orig+offload", "model.clip_grad_norm_"), ("zero2", "gradient_clipping")]
)
def test_torchs_clipping_of_a_sharded_gradient_is_named(ask, stack, advice):
    [error] = ask(text_of("own_loop"), stack, "clip").errors
    assert error.slug == "clip-sharded-gradient" and advice in error.fix
    assert "nn.utils.clip_grad_norm_" in error.locations[0].source


@pytest.mark.parametrize(
    ("stack", "nproc"),
    [
        ("zero0+bf16", 2),
        ("zero0+bf16+client", 2),
        ("zero2+offload+bf16", 2),
        ("fsdp1+whole+bf16", 2),
        ("fsdp1+hybrid+orig", 4),
    ],
)
def test_weights_that_a_wrapper_replicates_are_compared(ask, stack, nproc):
    options = {"nproc": nproc, "skip": [*driver.QUESTIONS]}
    examined = ask(text_of("own_loop"), stack, "none", **options).examined["drift"]
    assert "weight comparison" in examined and "without" not in examined
    [error] = ask(text_of("own_loop"), stack, "weights", **options).errors
    assert error.slug == "weights-changed" and ".mul_(0.9)" in error.locations[0].source


def test_lightning_with_zero_2_exits_0(ask):
    report = ask(text_of("with_lightning"), "zero2", "none", skip=())
    assert report.exit_status == 0 and not report.warnings, report


def test_a_broken_probe_of_flat_parameters_gives_no_pass(ask):
    [probe] = (each for each in broken_probes.probes("check/scaling") if each[0].endswith(".flat_parameters"))
    report = ask(broken_probes.breaking(*probe) + text_of("own_loop"), "fsdp1", "none", skip=["unrepeatable"])
    assert "a broken probe" in next(each.reason for each in report.not_checked if each.kind == "scaling")
