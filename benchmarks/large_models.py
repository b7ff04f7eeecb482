"""A whole check of a Trainer job on a model of Llama 3's 70 billion parameters: its time, and its peak memory."""

import json
import subprocess
import time
from contextlib import suppress
from functools import partial

import psutil
from harness import INSTEP, SCRIPTS, figure, in_a_folder, run_parts

LLAMA_70B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "vocab_size": 128256,
    "bos_token_id": 128000,
    "eos_token_id": 128001,
    "rope_theta": 500000.0,
    "torch_dtype": "bfloat16",
}
SAMPLE_SECONDS = 0.5  # reading the shares of pages takes CPU time from the check
LONGEST_SECONDS = 600


def memory_of(process):
    """Of it and all its descendants, with a page that several share counted once."""
    total = 0
    with suppress(psutil.Error):
        for each in (process, *process.children(recursive=True)):
            with suppress(psutil.Error):
                total += each.memory_full_info().pss
    return total


def check(folder, *arguments):
    command = [*INSTEP, "check", "--json", "report.json", SCRIPTS / "llama_trainer.py", "llama-70b", *arguments]
    start, peak = time.perf_counter(), 0
    with open(folder / "output", "w") as output:
        process = psutil.Popen(command, cwd=folder, stdout=output, stderr=subprocess.STDOUT)
    while process.poll() is None:
        peak = max(peak, memory_of(process))
        if time.perf_counter() - start > LONGEST_SECONDS:
            process.terminate()
        time.sleep(SAMPLE_SECONDS)
    seconds, printed = time.perf_counter() - start, (folder / "output").read_text()
    if process.returncode or json.loads((folder / "report.json").read_text())["not_checked"]:
        raise SystemExit(f"{command} exited {process.returncode}:\n{printed}")
    if "from 70.6 billion" not in printed:
        raise SystemExit(f"the model was not scaled down:\n{printed}")
    return seconds, peak


def measure(folder, title, *arguments):
    (folder / "llama-70b").mkdir()
    (folder / "llama-70b/config.json").write_text(json.dumps(LLAMA_70B))
    seconds, peak = check(folder, *arguments)
    figure(f"a whole check of a {title}", seconds, "s", 60)
    figure("  its peak memory, over all processes", peak / 1e9, "GB", 6)


PARTS = {
    "full": partial(in_a_folder, measure, "70B Trainer job"),
    "lora": partial(in_a_folder, measure, "70B Trainer job with LoRA", "--lora"),
}

if __name__ == "__main__":
    run_parts(PARTS)
