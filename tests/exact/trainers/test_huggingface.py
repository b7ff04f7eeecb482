"""`make_exact` on the Transformers Trainer and on TRL's trainers."""

import json
import warnings
from functools import partial

import pytest
import torch
from support.trainer_ranks import WORLD_SIZES, each_rank, refusal, result

import instep
from instep.library.first_seeding import FIRST_SEEDING

pytestmark = pytest.mark.slow
ci = pytest.mark.ci


@pytest.fixture(scope="module", autouse=True)
def frameworks():
    """Imported only if a test here runs."""
    global jobs, transformers
    import transformers
    from support import huggingface_jobs as jobs


def on_all(make, folder, sizes=WORLD_SIZES, **changes):
    first, *others = (result(ranks, jobs.train, make, folder / str(ranks), **changes) for ranks in sizes)
    for other in others:
        assert other == first
    return first


def logged(outcome, name):
    return [entry[name] for entry in outcome["logs"] if name in entry]


def with_parts(kind=None, **parts):
    """Each part is a function that makes it."""

    def make(folder, **changes):
        made = {name: each() for name, each in parts.items()}
        return jobs.language_model(folder, kind=kind or transformers.Trainer, parts=made, **changes)

    return make


@ci
@pytest.mark.parametrize("job", ["language_model", "sft", "dpo"])
def test_one_result_for_every_split_and_across_a_resume(job, tmp_path):
    make, saving = getattr(jobs, job), {"save_strategy": "steps", "save_steps": 1}
    whole = on_all(make, tmp_path, **saving)
    assert len(logged(whole, "loss")) == 3 and len(logged(whole, "eval_loss")) == 2
    # Inside an epoch and a logging window, at the end of an epoch, and before the short step.
    for saved_on, step, ranks in [(2, 1, 3), (3, 3, 1), (1, 5, 2)]:
        checkpoint = tmp_path / str(saved_on) / f"checkpoint-{step}"
        assert result(ranks, jobs.train, make, tmp_path / "resumed", checkpoint) == whole


def classifier(folder, dropout, **changes):
    """Its loss is a mean over each micro-batch, and it counts no labels."""

    class Weighted(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            outputs = model(input_ids=inputs["input_ids"])
            loss = torch.nn.functional.cross_entropy(outputs.logits[:, 0], inputs["input_ids"][:, 1])
            return (loss, outputs) if return_outputs else loss

    trainer = jobs.language_model(folder, dropout, Weighted, **changes)
    trainer.model_accepts_loss_kwargs = False
    return trainer


@ci
@pytest.mark.parametrize("job", ["language_model", "classifier", "sft", "dpo"])
def test_it_trains_and_logs_as_the_plain_trainer_does(job, tmp_path):
    """SGD without clipping shows a wrong factor, which Adam would hide."""
    make = classifier if job == "classifier" else getattr(jobs, job)
    settings = {"dropout": 0.0, "train_sampling_strategy": "sequential", "optim": "sgd", "max_grad_norm": 0.0}
    settings |= {"learning_rate": 0.3, "include_num_input_tokens_seen": "all"}
    plain = result(1, jobs.train, make, tmp_path, exact=False, **settings)
    exact = result(3, jobs.train, make, tmp_path, **settings)
    assert exact["weights"] == pytest.approx(plain["weights"], abs=1e-5)
    assert exact["loss"] == pytest.approx(plain["loss"], rel=1e-5)
    for ours, theirs in zip(exact["logs"], plain["logs"], strict=True):
        assert ours | {"epoch": 0} == pytest.approx(theirs | {"epoch": 0}, rel=1e-3, abs=1e-5)


def with_scaler(folder, **changes):
    """Accelerate makes a scaler only for a GPU. This one overflows at first."""
    trainer = jobs.language_model(folder, fp16=True, **changes)
    trainer.accelerator.native_amp = True
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20, backoff_factor=2.0**-6)
    return trainer


@ci
def test_fp16_skips_the_same_steps(tmp_path):
    whole = on_all(with_scaler, tmp_path, (1, 3), logging_steps=1, save_strategy="steps", save_steps=2)
    norms = logged(whole, "grad_norm")
    assert norms[0] in ("nan", float("inf")) and 0 < norms[-1] < 100
    resumed = result(2, jobs.train, with_scaler, tmp_path, tmp_path / "3" / "checkpoint-2", logging_steps=1)
    assert resumed == whole


@pytest.mark.parametrize(
    "changes",
    [
        pytest.param({"bf16": True, "activation_checkpointing": True, "neftune_noise_alpha": 5.0}, marks=ci),
        {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": True}},
        {"label_smoothing_factor": 0.1, "dataloader_drop_last": True, "data_seed": 3},
        {"dataloader_num_workers": 1, "dataloader_persistent_workers": True, "eval_on_start": True},
        {"lr_scheduler_type": "reduce_lr_on_plateau", "metric_for_best_model": "loss", "eval_strategy": "epoch"},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_arguments(changes, tmp_path):
    assert on_all(jobs.language_model, tmp_path, (1, 3), **changes)["logs"]


def test_torch_compile(tmp_path):
    make = with_parts(data_collator=lambda: partial(jobs.collate, length=9))
    on_all(make, tmp_path, (1, 2), torch_compile_backend="aot_eager", eval_strategy="no", num_train_epochs=1)


def test_a_model_that_model_init_makes(tmp_path):
    on_all(with_parts(model=lambda: None, model_init=lambda: lambda: jobs.gpt()), tmp_path, (1, 2))


def stream():
    return jobs.datasets.Dataset.from_list(jobs.texts(27)).to_iterable_dataset().shuffle(seed=0, buffer_size=8)


@pytest.mark.parametrize("data", [pytest.param("stream", marks=ci), "group_by_length"])
def test_other_orders_resume_in_their_second_epoch(data, tmp_path):
    if data == "stream":
        make, changes = with_parts(train_dataset=stream, eval_dataset=stream), {"max_steps": 7, "eval_steps": 7}
    else:
        make, changes = jobs.language_model, {"train_sampling_strategy": data}
    whole = on_all(make, tmp_path, (1, 3), save_strategy="steps", save_steps=4, **changes)
    resumed = result(2, jobs.train, make, tmp_path, tmp_path / "3" / "checkpoint-4", **changes)
    assert resumed["bits"] == whole["bits"] and logged(resumed, "eval_loss") == logged(whole, "eval_loss")


@ci
def test_early_stopping_and_the_best_model(tmp_path):
    make = with_parts(callbacks=lambda: [transformers.EarlyStoppingCallback(3, early_stopping_threshold=10.0)])
    changes = {"eval_steps": 1, "save_strategy": "steps", "save_steps": 1, "load_best_model_at_end": True}
    whole = on_all(make, tmp_path, (1, 2), metric_for_best_model="loss", **changes)
    assert whole["logs"][-1]["step"] == 4
    checkpoint = tmp_path / "2" / "checkpoint-3"
    assert result(3, jobs.train, make, tmp_path / "2", checkpoint, metric_for_best_model="loss", **changes) == whole


def predict(folder, exact=True, **changes):
    batches = []

    def metrics(prediction, compute_result=True):
        batches.append(len(prediction.label_ids))
        return {"samples": sum(batches), "sum": float(prediction.predictions.sum())} if compute_result else {}

    parts = {"compute_metrics": metrics, "preprocess_logits_for_metrics": lambda logits, labels: logits.argmax(-1)}
    trainer = jobs.language_model(folder, parts=parts, **changes)
    forwards = []
    trainer.model.register_forward_hook(lambda *_: forwards.append(1))
    output = (instep.make_exact(trainer) if exact else trainer).predict(jobs.texts(13, 1))
    return (output.predictions.tolist(), output.label_ids.tolist(), jobs.without_times(output.metrics)), len(forwards)


@ci
@pytest.mark.parametrize("changes", [{}, {"batch_eval_metrics": True, "include_for_metrics": ["inputs", "loss"]}])
def test_evaluation_is_shared_out_and_equals_one_plain_process(changes, tmp_path):
    plain, forwards = result(1, predict, tmp_path, exact=False, **changes)
    assert forwards == 7 and plain[2]["test_samples"] == 13
    assert each_rank(3, predict, tmp_path, **changes) == [(plain, 3)] * 3  # all run the first batch


def test_generation_by_sampling(tmp_path):
    def generate():
        args = jobs.arguments(tmp_path, transformers.Seq2SeqTrainingArguments, predict_with_generate=True)
        transformers.set_seed(0)
        trainer = transformers.Seq2SeqTrainer(jobs.gpt(), args, jobs.collate, eval_dataset=jobs.texts(9))
        instep.make_exact(trainer)
        return [trainer.predict(jobs.texts(9), max_length=14, do_sample=True).predictions.tolist() for _ in range(2)]

    first, again = result(1, generate)
    assert first != again and result(3, generate) == [first, again]


@ci
def test_callbacks_and_a_subclass_see_one_process(tmp_path):
    class Collecting(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            self.width = inputs["input_ids"].shape[1]  # which is assigned, and not kept
            self.widths.append(self.width)
            self.log({"width": self.width})
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)

    class Watching(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            seen.append((state.global_step, args.gradient_accumulation_steps * args.world_size, torch.rand(1).item()))

    def work():
        trainer = jobs.language_model(tmp_path, kind=Collecting, save_strategy="epoch")
        trainer.widths = []
        trainer.add_callback(Watching())
        instep.make_exact(trainer).train()
        assert trainer.args.gradient_accumulation_steps * trainer.args.world_size == 6
        return seen, trainer.widths, [entry["width"] for entry in trainer.state.log_history if "width" in entry]

    seen = []
    steps, widths, logs = result(1, work)
    assert [each[:2] for each in steps] == [(step, 6) for step in range(1, 7)]
    assert widths == logs and len(widths) == 2 * 14 + 2 * 6
    assert result(3, work) == (steps, widths, logs)
    assert (
        torch.load(tmp_path / "checkpoint-3" / "training_args.bin", weights_only=False).gradient_accumulation_steps == 2
    )


def counting(in_loss):
    class Counting(transformers.Trainer):
        calls = 0

        def compute_loss(self, model, inputs, *args, **kwargs):
            self.calls += 1
            return super().compute_loss(model, inputs, *args, **kwargs) * (1 + in_loss * (self.calls % 6))

    return with_parts(Counting)


@ci
@pytest.mark.parametrize("ranks", [1, 2])
def test_state_between_micro_batches_is_refused(ranks, tmp_path):
    message = refusal(ranks, jobs.train, counting(in_loss=True), tmp_path, eval_strategy="no")
    assert "`calls` changes with each micro-batch" in message or "keeps state from shard to shard" in message


def test_a_counter_that_changes_no_result_may_be_ignored(tmp_path):
    assert "ignore_buffers" in refusal(2, jobs.train, counting(in_loss=False), tmp_path, eval_strategy="no")
    on_all(counting(in_loss=False), tmp_path, (1, 2), eval_strategy="no", options={"ignore_buffers": ["calls"]})


def test_a_loss_that_reads_a_list_of_earlier_micro_batches_is_refused(tmp_path):
    class Remembering(transformers.Trainer):
        def __init__(self, **parts):
            super().__init__(**parts)
            self.earlier = []

        def compute_loss(self, model, inputs, *args, **kwargs):
            loss = super().compute_loss(model, inputs, *args, **kwargs)
            self.earlier.append(loss.item())
            return loss / sum(self.earlier)

    message = refusal(1, jobs.train, with_parts(Remembering), tmp_path, eval_strategy="no")
    assert "keeps state from shard to shard" in message


@ci
def test_a_head_that_was_made_without_a_seed_is_refused(tmp_path):
    def unseeded():
        torch.seed()
        return jobs.gpt()

    assert "instep.seed" in refusal(2, jobs.train, with_parts(model=unseeded), tmp_path)


@pytest.mark.parametrize(("before", "draws", "warns"), [("seed", 1, True), ("seed", 0, False), ("manual", 1, False)])
def test_one_process_is_warned_of_draws_before_the_trainers_seed(before, draws, warns, tmp_path):
    def work():
        model, args = jobs.gpt(), jobs.arguments(tmp_path, eval_strategy="no")
        torch.seed()
        FIRST_SEEDING.watch()  # as `import instep` does in a program that names make_exact
        if before == "manual":
            torch.manual_seed(1)
        torch.rand(draws)
        with warnings.catch_warnings(record=True) as caught:
            instep.make_exact(transformers.Trainer(model, args))
        return any("before making the model" in str(each.message) for each in caught)

    assert result(1, work) == warns


def test_a_stream_that_each_rank_divides_is_refused(tmp_path):
    def share():
        from datasets.distributed import split_dataset_by_node

        return split_dataset_by_node(stream(), torch.distributed.get_rank(), 2)

    assert "whole dataset" in refusal(2, jobs.train, with_parts(train_dataset=share), tmp_path, max_steps=2)


@ci
def test_what_cannot_be_exact_is_refused_at_once(tmp_path):
    def work():
        messages = []
        for change in [
            lambda trainer: setattr(trainer, "is_fsdp_enabled", True),
            lambda trainer: setattr(trainer, "is_deepspeed_enabled", True),
            lambda trainer: setattr(trainer, "is_model_parallel", True),
            lambda trainer: setattr(trainer.args, "_n_gpu", 2),
            lambda trainer: setattr(trainer.args, "auto_find_batch_size", True),
            lambda trainer: setattr(trainer.accelerator.dataloader_config, "split_batches", True),
            lambda trainer: setattr(trainer.args, "train_sampling_strategy", "batch_rebalance"),
            lambda trainer: setattr(trainer.args, "optim", "galore_adamw_layerwise"),
            lambda trainer: setattr(trainer, "_buffered_inputs", None),
            lambda trainer: setattr(trainer.args, "precompute_ref_log_probs", True),
            lambda trainer: delattr(trainer, "is_model_parallel"),
            instep.make_exact,
        ]:
            change(trainer := jobs.language_model(tmp_path))
            with pytest.raises(instep.ExactError) as raised:
                instep.make_exact(trainer)
            messages.append(str(raised.value))
        return messages

    causes = ["FSDP", "DeepSpeed", "device_map", "DataParallel", "auto_find_batch_size", "split_batches"]
    causes += ["batch_rebalance", "during backward", "generations", "precompute", "installed version lacks", "already"]
    for cause, message in zip(causes, result(1, work), strict=True):
        assert cause in message


@ci
def test_a_resume_that_cannot_be_exact_is_refused(tmp_path):
    saving, make = (
        {"save_strategy": "steps", "save_steps": 1, "max_steps": 2, "eval_strategy": "no"},
        jobs.language_model,
    )
    result(1, jobs.train, make, tmp_path / "plain", exact=False, **saving)
    result(1, jobs.train, make, tmp_path, **saving)
    plain, ours = tmp_path / "plain" / "checkpoint-1", tmp_path / "checkpoint-1"
    assert "without make_exact" in refusal(1, jobs.train, make, tmp_path, plain)
    assert "gradient_accumulation_steps=3" in refusal(
        2, jobs.train, make, tmp_path, ours, gradient_accumulation_steps=6
    )
    assert "ignore_data_skip" in refusal(1, jobs.train, make, tmp_path, ours, ignore_data_skip=True)
    other_data = with_parts(train_dataset=lambda: jobs.texts(27, 5))
    assert "not what it was" in refusal(1, jobs.train, other_data, tmp_path, ours)

    def go_on():
        with warnings.catch_warnings(record=True) as caught:
            steps = jobs.train(make, tmp_path, plain, options={"strict": False})["logs"][-1]["step"]
        return steps, any("without make_exact" in str(each.message) for each in caught)

    assert result(1, go_on) == (6, True)
    assert result(1, jobs.train, make, tmp_path, ours, exact=False)["logs"][-1]["step"] == 6
    assert json.loads((ours / "trainer_state.json").read_text())["global_step"] == 1
