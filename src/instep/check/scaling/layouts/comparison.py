"""The order of the experiments for a model-parallel job. A healthy script takes four launches."""

from typing import Any

from msgspec.structs import replace

from instep.check import events as check_events
from instep.check.answer import Answer, evidence
from instep.check.scaling.analysis import NoVerdict, wording
from instep.check.scaling.analysis.traced_step import ScalingCause
from instep.check.scaling.launches import ReplayFailed, ReplayLauncher
from instep.check.scaling.layouts import controls, events
from instep.check.scaling.layouts.analysis import forward_blame, gradient_blame, initial, proof, updates
from instep.check.scaling.layouts.analysis.gradients import IterationGradients
from instep.check.scaling.layouts.analysis.layout import Choices, Layout
from instep.check.scaling.layouts.experiments import LARGE_LOSS, Experiments, Trial
from instep.check.scaling.layouts.search import LayoutSearch
from instep.report import Finding, phrases
from instep.report.catalogue import finding

_FEWEST_ITERATIONS, _MOST_ITERATIONS = 2, 4


class LayoutComparison:
    """`run` adds findings to the answer, and raises NoVerdict unless the question is answered."""

    def __init__(self, launcher: ReplayLauncher, answer: Answer) -> None:
        self._session, self._answer = launcher.session, answer
        ranks = self._session.first.ranks
        self._optimizers = max(len({each.optimizer for each in rank.of(check_events.Stepped)}) for rank in ranks)
        # A pipeline makes many backward passes for each batch, and only some of its stages may load any.
        batches = max(len(rank.of(check_events.Delivered)) for rank in ranks)
        if launcher.config.batch_source == "rows" and batches * self._optimizers >= self._session.first.steps:
            launcher.change(batch_source="loader")
        affordable = min(max(launcher.config.steps // self._optimizers, _FEWEST_ITERATIONS), _MOST_ITERATIONS)
        self._experiments = Experiments(launcher, affordable)

    def run(self) -> bool:
        """False if each rank turns out to hold the whole model, and to have batches of its own."""
        experiments = self._experiments
        experiments.survey_ranks(self._optimizers)
        surveyed = self._surveyed()
        if cause := initial.dropped_layers(surveyed):
            self._report(cause)
            return True
        is_plain = surveyed.is_replicated and len(experiments.leaders) == len(surveyed.ranks)
        if is_plain and not self._session.job.against:
            return False
        self._search = LayoutSearch(experiments, surveyed)
        guess = self._search.first_guess()
        if trial := self._agreeing(experiments.run(guess, experiments.first_config(guess))):
            self._judge_the_rest(trial)
        return True

    def _surveyed(self) -> Layout:
        try:
            return self._experiments.survey_reference()
        except ReplayFailed as failure:
            reason = str(failure).replace("on one process with all samples", "as one process")
            given = "with the arguments of --against, " if self._session.job.against else ""
            advice = 'if it takes its degrees of parallelism as arguments, set each to 1 with --against "ARGS"'
            raise NoVerdict(f"{given}{reason}; {advice}") from None

    def _agreeing(self, trial: Trial) -> Trial | None:
        """A trial in which all gradients agree. Otherwise the cause is reported."""
        experiments = self._experiments
        while faulty := trial.faulty:
            if experiments.reads_joined_size(trial.ranks, trial.reference):
                trial = experiments.rearranged(trial, trial.layout)
                continue
            controls.require_same_inputs(experiments, trial, faulty)
            controls.require_float64(trial)
            if trial.config.loss_scales and controls.is_scaled_unevenly(faulty):
                trial = experiments.run(trial.layout, replace(trial.config, loss_scales=()))
                continue
            clips = bool(trial.config.loss_scales and faulty.number)  # the small loss of the first gave no difference
            if cause := gradient_blame.changed_afterwards(faulty, clips):
                self._report(cause, faulty)
                return None
            if faulty.number != trial.config.traced:
                trial = experiments.run(trial.layout, replace(trial.config, traced=faulty.number))
                if not trial.faulty or trial.faulty.number != faulty.number:
                    raise NoVerdict("the script does not compute the same gradients each time that it is run")
                continue
            if (result := self._explained(trial, faulty)) is None:
                return None
            trial = result
        return trial

    def _explained(self, trial: Trial, faulty: IterationGradients) -> Trial | None:
        """Reports the cause, or returns a fairer trial."""
        experiments = self._experiments
        if not trial.traces.is_complete:
            raise NoVerdict(
                "the gradients differ, and an iteration has too many operations to verify the sharding layout"
            )
        controls.require_replayed_draws(experiments, trial, faulty)
        if trial.divergence and (cause := self._unshared_batches(trial)):
            self._report(cause, faulty)
            return None
        if trial.divergence and (unnormalised := self._behind_batch_norm(trial)):
            return unnormalised
        if (better := self._search.improved(trial)) is not trial:
            return better
        found = trial.divergence
        if (not found or found.in_loss) and not proof.saw_all_samples(trial.traces):
            raise NoVerdict("one process did not compute its loss from all of the ranks' samples")
        if found:
            self._report(forward_blame.cause_of(trial.traces, found), faulty)
            return None
        blame = gradient_blame.GradientBlame(trial.traces, faulty, trial.step(faulty.number).backward_at)
        target = blame.step.part.piece.target
        if not proof.is_shown(trial.traces, target) or initial.unequal_copies(trial.layout, [target]):
            raise NoVerdict(
                f"the gradient of `{blame.step.part.name}` differs, but its sharding layout could not be verified"
            )
        controls.require_no_fixed_divisor(trial, blame.step)
        self._report(blame.cause(), faulty, blame.step.size)
        return None

    def _unshared_batches(self, trial: Trial) -> ScalingCause | None:
        """Set if ranks that hold one model have different batches, and the same batches put that right."""
        layout, streams = trial.layout, self._experiments.batches.streams
        apart = [each for each in layout.model_groups if len({streams[rank] for rank in each if rank in streams}) > 1]
        splits_matrices = any(each.splits and len(each.target.shape) == 2 for each in layout.parts)
        if not apart or not (splits_matrices or layout.has_stages):  # experts are meant to get different batches
            return None
        try:
            cured = self._experiments.sharing_batches(trial, layout.model_groups)
        except NoVerdict:
            return None
        if cured.faulty and cured.divergence:
            return None
        loaders = self._session.first.ranks[apart[0][0]].of(check_events.LoaderInfo)
        loader = next((each for each in loaders if f"loader {each.number}" == self._experiments.batches.site), None)
        taken = self._experiments.batches.loads(apart[0][0])[0][0].place if apart[0][0] in streams else None
        places = [(loader.sampler_place, "its sampler"), *forward_blame.noted(loader.stack, "")] if loader else []
        message = f"{phrases.ranks(apart[0])} hold parts of one model, but get different batches"
        return ScalingCause("unshared-batch", message, [*places, (taken, "taken here")])

    def _behind_batch_norm(self, trial: Trial) -> Trial | None:
        assert trial.divergence
        launcher, node = self._experiments.launcher, trial.traces.reference.trace.nodes[trial.divergence.number]
        if "batch_norm" not in node.name or launcher.config.fixed_norms:
            return None
        message = "BatchNorm normalises each rank's or micro-batch's part of the batch by itself"
        self._report(
            ScalingCause("per-rank-batchnorm", message, forward_blame.noted(node.stack, "")), severity="warning"
        )
        launcher.change(fixed_norms=True)
        return self._experiments.run(trial.layout, trial.config)

    def _judge_the_rest(self, trial: Trial) -> None:
        """The gradients have proven the layout."""
        layout, setup = trial.layout, self._experiments.ranks.of(events.LayoutSetup)[0]
        if not (telling := [each for each in trial.iterations if each.is_telling]):
            raise NoVerdict("every gradient is zero or not finite, which proves nothing")
        if untrained := next((each.untrained for each in trial.iterations if each.untrained), None):
            message = f"one process trains `{untrained[0].name}`, and no rank's optimizer gets a gradient for it"
            places = [(setup.optimizer_at, ""), (untrained[0].held.made_at, "made here")]
            return self._report(ScalingCause("untrained-parameter", message, places))
        plain = [each for each in telling if trial.config.loss_scales[each.number :][:1] != (LARGE_LOSS,)]
        causes = [
            initial.unequal_copies(layout, layout.by_target)
            or initial.other_scale(layout)
            or initial.equal_shards(layout),
            next(filter(None, (updates.other_setting(each, setup.optimizer_at) for each in telling)), None)
            or next(filter(None, (updates.other_update(each, trial.step(each.number).place) for each in plain)), None),
        ]
        for cause in filter(None, causes):
            self._report(cause)
        self._note_fused_order(layout, setup)
        if factor := next((f for each in telling if (f := updates.common_rate_factor(each)) not in (None, 1)), None):
            message = f"the learning rate is {factor:.4g} times the single-process one"
            self._report(ScalingCause("scaled-learning-rate", message, [(setup.optimizer_at, "")]), severity="note")
        largest = max(each.size for found in telling for each in found.pieces)
        self._answer.remarks.append(
            f"{_described(layout)}; in float64 their gradients differ from the single-process ones by "
            f"{phrases.percent(largest)} at most"
        )
        counts = {"rank": len(layout.ranks), "parameter": len(layout.reference), "step": len(telling)}
        self._answer.examined = evidence(**counts)

    def _note_fused_order(self, layout: Layout, setup: events.LayoutSetup) -> None:
        """From random weights this trains the same model, but from a checkpoint it does not."""
        contiguous = layout.choosing(Choices(order=layout.choices.order))
        for target, parts in layout.by_target.items():
            is_fused = any(layout.choices.sections.get(axis) for axis, _ in layout.splits_of(target).values())
            if is_fused and contiguous.starts_alike([target]) and not layout.starts_alike([target]):
                message = f"`{parts[0].name}` is sharded as one block, but each rank uses its shard as a fused weight"
                uses = self._experiments.reference.of(events.TracedValue)
                own = {number for number, node in enumerate(uses) if node.key == target}
                used = next((node.stack for node in uses if own.intersection(node.inputs)), ())
                places = [*forward_blame.noted(used, "used here")[:1], *initial.made(parts[0].held)]
                severity = "error" if setup.loaded_state else "note"
                return self._report(ScalingCause("fused-weight-order", message, places), severity=severity)

    def _report(
        self, cause: ScalingCause, faulty: IterationGradients | None = None, size: float = 0.0, **fields: Any
    ) -> None:
        details, ranks = list(cause.details), range(self._session.first.world)
        if faulty:
            size = size or max(each.size for each in faulty.wrong)
            names = list(dict.fromkeys(each.part.name for each in faulty.wrong))
            apart = (
                f"differs from the single-process one by up to {phrases.percent(size)}"
                if size < float("inf")
                else "has NaN or Inf values"
            )
            details.insert(0, f"in float64, the gradient {apart} for {phrases.names(names, 3)}")
            fields |= {"step": faulty.number}
        fix = {"fix": cause.fix} if cause.fix else {}
        found: Finding = finding(
            cause.slug,
            cause.message,
            ranks=list(ranks),
            locations=wording.locations_of(cause),
            details=details,
            **fields,
            **fix,
        )
        self._answer.findings.append(found)


def _described(layout: Layout) -> str:
    sharded = sum(bool(layout.splits_of(each)) for each in layout.by_target)
    distributed = sum(not (layout.splits_of(each) or layout.is_everywhere(each)) for each in layout.by_target)
    kinds = {
        "sharded": sharded,
        "on some ranks only": distributed,
        "replicated": len(layout.by_target) - sharded - distributed,
    }
    counts = ", ".join(f"{count} {kind}" for kind, count in kinds.items() if count)
    return f"of {phrases.count(len(layout.by_target), 'parameter')}, the ranks have {counts}"
