"""Of a Transformers Trainer, and of TRL's subclasses."""

from typing import Any

from instep.torch_compat import patch

TESTED = "transformers 5.27 and accelerate 1.16"

SAVE_GENERATORS = "_save_rng_state"  # (folder), in each checkpoint that can be resumed, before trainer_state.json
LOAD_GENERATORS = "_load_rng_state"
LOAD_OPTIMIZER = "_load_optimizer_and_scheduler"  # (folder), after trainer_state.json was read
COUNT_INPUT_TOKENS = "_track_num_input_tokens"  # (inputs)

NAMES = (
    *(SAVE_GENERATORS, LOAD_GENERATORS, LOAD_OPTIMIZER, COUNT_INPUT_TOKENS),
    *("get_batch_samples", "get_resumed_dataloader", "get_total_train_batch_size"),
    *("get_tp_size", "get_cp_size", "get_sp_size", "is_model_parallel", "is_fsdp_enabled", "is_deepspeed_enabled"),
    *("args.train_sampling_strategy", "args.include_num_input_tokens_seen", "args.include_for_metrics"),
    *("callback_handler.call_event", "accelerator.gradient_state.dataloader_references"),
)

# Only some of TRL's trainers have these.
TOKEN_COUNTER = "_total_train_tokens"
TOKEN_LOGS = "_metrics.*.num_tokens"  # copies of that counter
_GENERATED_BATCHES = "_buffered_inputs"


def remember_installed_packages() -> list[patch.Undo]:
    """Each step would search the path for one package, and each micro-batch parse the settings of another."""
    return [
        *patch.remember("accelerate.optimizer", "is_lomo_available"),
        *patch.remember("transformers.trainer", "is_sagemaker_mp_enabled"),
    ]


def counters(trainer: Any) -> list[str]:
    """The attributes to which each micro-batch adds."""
    return [TOKEN_COUNTER] * hasattr(trainer, TOKEN_COUNTER)


def log_token_count(trainer: Any, mode: str) -> None:
    """As TRL does after each micro-batch."""
    if counters(trainer):
        trainer._metrics[mode]["num_tokens"] = [getattr(trainer, TOKEN_COUNTER)]


def keeps_generations(trainer: Any) -> bool:
    """Whether it generates in one micro-batch what later ones train on."""
    return hasattr(trainer, _GENERATED_BATCHES)
