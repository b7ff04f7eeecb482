"""What `check` can substitute in a job, and the reporting of what it did."""

from instep.check.fake_cuda.settings import Notify

TEXTS = {
    "cuda": "CUDA devices were simulated on the CPU, each with a generator of its own",
    "shared-gpus": "ranks shared GPUs, since there are fewer GPUs than ranks",
    "too-few-gpus": "the GPUs were not used, since there are fewer than ranks; --device cuda uses them",
    "deterministic": "the GPUs ran deterministic kernels and math attention, whatever the script had chosen",
    "nccl": "gloo replaced NCCL",
    "autocast-off": "autocast was off, so its regions ran in full precision",
    "grad-scaler-off": "GradScaler was off",
    "sync-batch-norm": "SyncBatchNorm ran its own collectives around CPU versions of its kernels",
    "data-parallel": "DataParallel ran its replicas one after another",
    "mesh": "a CPU mesh replaced a CUDA device mesh",
    "streams": "CUDA streams and events did nothing, so races between streams cannot show",
    "attention": "attention could use the math backend, which the script had turned off",
    "hub-kernels": "Transformers kept its own layers in place of kernels from the Hub",
    "graphs": "make_graphed_callables captured no CUDA graphs",
    "compile": "torch.compile ran its functions uncompiled",
    "deepspeed-adam": "DeepSpeed's Adam ran on torch's operations in place of its own kernels",
    "deepspeed-batch-size": "DeepSpeed's `train_batch_size` was set for the ranks of this check",
    "spawn": "the script started its own ranks",
    "lightning": "Lightning's `devices` and `num_nodes` were set to the ranks of this check",
}

_notify: list[Notify] = []
_reported: set[str] = set()


def report_to(notify: Notify) -> None:
    _notify[:] = [notify]
    _reported.clear()


def used(key: str) -> None:
    if key not in _reported:
        _reported.add(key)
        for notify in _notify:
            notify(key, TEXTS[key])
