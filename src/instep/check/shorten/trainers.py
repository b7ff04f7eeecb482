"""Asks a framework's trainer to finish, so that the script goes on to its evaluation."""

from typing import Any

from instep.instrument import user_code


def is_dispatching() -> bool:
    """Whether Accelerate is reading a loader on rank 0 alone, to send the batches to the other ranks."""
    return any(frame.f_code.co_qualname.startswith("DataLoaderDispatcher.") for frame in user_code.frames())


def ask_to_finish() -> bool:
    """Whether this step was made by a trainer that can be asked."""
    for frame in user_code.frames():
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("transformers", "lightning", "pytorch_lightning"):
            continue
        trainer: Any = frame.f_locals.get("self")
        if package == "transformers" and hasattr(trainer, "control") and hasattr(trainer, "args"):
            trainer.control.should_training_stop = True
            trainer.control.should_evaluate = trainer.args.eval_strategy == "steps"
            return True
        if package != "transformers" and hasattr(trainer, "fit_loop") and hasattr(trainer, "should_stop"):
            trainer.should_stop = True
            return True
    return False
