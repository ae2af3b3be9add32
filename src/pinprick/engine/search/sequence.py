"""All the attacks on one image, in order. It runs the same way in any process."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from pinprick.attacks import registry
from pinprick.attacks.options import ConfiguredAttack
from pinprick.attacks.protocol import GradientOutcome, Search, Task
from pinprick.attacks.surrogates import Surrogate
from pinprick.engine.querying.jobs import Steps
from pinprick.engine.search.abstention import search_for_abstention
from pinprick.engine.search.candidates import CandidateGenerator, start_search
from pinprick.engine.search.donors import DonorPool
from pinprick.engine.search.jpeg_candidates import JpegCandidateGenerator, JpegProjector
from pinprick.engine.search.known_examples import KnownExamples, WeakerRuns
from pinprick.engine.search.outages import MAX_REPEAT_COUNT
from pinprick.engine.search.runner import AttackRunner
from pinprick.engine.search.verification import (
    REPEAT_COUNT,
    VerificationPolicy,
    find_majority_label,
    verify_example,
)
from pinprick.engine.setup.sampling import Sample, create_rng
from pinprick.errors import ModelError
from pinprick.labels import ModelOutput
from pinprick.pixels import Image, Pixels, compute_digest, to_float
from pinprick.runs.schema import Attempt, Record, Status
from pinprick.threat import Criterion, Mask, Threat

type Outcome = tuple[Record, Pixels | None]
"""The finished record and its closest adversarial example, which may lie beyond eps."""

# A minimised example that fails the majority rule is scaled by each of these in turn.
_RECHECK_SCALES = (1.03, 1.1, 1.25, 1.5, 2.0)
_STATUS_PRIORITY: tuple[Status, ...] = ("fooled", "error", "not_attacked", "not_found")


class ImageInput(NamedTuple):
    """One image and the resources that its attacks may use."""

    record: Record
    pixels: Pixels
    donors: Sequence[Image]
    surrogates: Sequence[Surrogate]
    known_examples: Sequence[Pixels] = ()
    gradient_outcomes: Mapping[str, GradientOutcome] | None = None
    """By attack name. Without them, a gradient attack is replaced by the query attack."""
    mask: Mask | None = None


@dataclass(frozen=True)
class InputLoader:
    sample: Sample
    donors: DonorPool
    surrogates: Sequence[Surrogate]
    known_examples: KnownExamples
    weaker_runs: WeakerRuns

    def load_input(self, record: Record) -> ImageInput:
        return ImageInput(
            record,
            self.sample.data.load_image(record.index),
            self.donors.get_donors(record.target),
            self.surrogates,
            [
                *self.weaker_runs.load_near_misses(record.index),
                *self.known_examples.load_examples(record.digest),
            ],
            mask=self.sample.data.load_mask(record.index),
        )


@dataclass(frozen=True)
class AttackSequence:
    threat: Threat
    attacks: Sequence[ConfiguredAttack]
    budget: int
    seed: int
    policy: VerificationPolicy
    has_labels: bool

    @property
    def worst_case(self) -> int:
        """The most queries that one image sends to the model under test, if none fails."""
        is_randomized = self.policy.is_randomized
        # Minimising verifies the first and last examples or, by majority, every closer one.
        example_count = (self.budget if is_randomized else 2) if self.threat.minimize else 1
        repeat_count = REPEAT_COUNT if is_randomized else 1
        goal = self.threat.goal
        # One more for a wrong label that is no success, and one for the clean image as a control.
        extra_count = (self.threat.targeted or goal.forces_abstention) + goal.forces_abstention
        verification_count = (example_count + extra_count) * repeat_count
        if goal.abstain_labels and not goal.forces_abstention:
            verification_count += repeat_count + MAX_REPEAT_COUNT
        search_count = 0 if self.policy.uses_search_copy else self.budget
        return len(self.attacks) * (search_count + verification_count) + self._label_vote_count

    @property
    def _label_vote_count(self) -> int:
        """Without true labels, one noisy clean prediction would make any candidate a success."""
        needs_vote = self.policy.is_randomized and not (self.has_labels or self.threat.targeted)
        return REPEAT_COUNT * needs_vote

    @property
    def untargeted(self) -> "AttackSequence":
        """The same attacks at the same eps, as a run without `targets` or `minimize` has them."""
        return replace(self, threat=replace(self.threat, targeted=False, minimize=False))

    def is_final(self, record: Record) -> bool:
        """Whether no larger budget could change `record`."""
        return not self.threat.minimize and all(a.status == "fooled" for a in record.attempts)

    def create_task(self, image: ImageInput, threat: Threat) -> Task:
        original = np.array(to_float(image.pixels))
        original.flags.writeable = False
        label, target, _ = image.record.create_criterion(threat.goal)
        threat = threat if image.mask is None else threat.with_mask(image.mask)
        task = Task(original, label, target, threat, self.budget, image.donors, image.surrogates)
        return replace(task, mask=image.mask)

    def attack_image(self, image: ImageInput) -> Steps[Outcome]:
        try:
            image = yield from self._vote_on_label(image)
        except ModelError as error:
            return replace(image.record, status="error", message=str(error)), None
        attempts = [Attempt(attack=a.name, status="not_attacked") for a, _ in self.attacks]
        attempts[0] = replace(attempts[0], verification=self._label_vote_count)
        return (yield from self._run_attacks(image, attempts, "not_attacked"))

    def recheck_example(self, image: ImageInput, example: Pixels) -> Steps[Outcome]:
        """Apply the majority rule to an example verified once. If it fails, resume the search."""
        closest = image.record.closest
        assert closest is not None
        checked = replace(closest, verification=closest.verification + self._label_vote_count)
        try:
            image = yield from self._vote_on_label(image)
            criterion = image.record.create_criterion(self.threat.goal)
            for pixels in self._scale_example(example, image.pixels):
                verdict = yield from verify_example(pixels, criterion, self.policy)
                verification_count = checked.verification + verdict.query_count
                checked = replace(
                    checked, verification=verification_count, repeats=len(verdict.replies)
                )
                if verdict.is_adversarial:
                    break
        except ModelError as error:
            return replace(image.record, status="error", message=str(error)), None
        if verdict.is_adversarial and pixels is not example:
            distance = self.threat.distance(pixels, self.threat.as_sent(image.pixels))
            trace = [
                *(step for step in checked.trace if step[1] > distance),
                (checked.spent, distance),
            ]
            checked = replace(
                checked, distance=distance, digest=compute_digest(pixels).hex(), trace=trace
            )
        attempts = [checked if attempt is closest else attempt for attempt in image.record.attempts]
        if verdict.is_adversarial:
            return merge_attempts(image.record, attempts), pixels
        return (yield from self._run_attacks(image, attempts, "fooled"))

    def _scale_example(self, example: Pixels, original: Pixels) -> Iterator[Pixels]:
        """A minimising attack has no budget left, and its example lies on the noisy boundary."""
        yield example
        image = to_float(original)
        for scale in _RECHECK_SCALES if self.threat.minimize else ():
            scaled = self.threat.as_sent(
                self.threat.project(image, (to_float(example) - image) * scale)
            )
            if self.threat.jpeg:
                scaled = JpegProjector(self.threat, original).project_candidate(scaled)
            yield scaled

    def _vote_on_label(self, image: ImageInput) -> Steps[ImageInput]:
        if not self._label_vote_count:
            return image
        label = yield from find_majority_label(
            self.threat.as_sent(image.pixels), self.policy.parser
        )
        return image._replace(record=replace(image.record, label=label, prediction=label))

    def _run_attacks(
        self, image: ImageInput, previous_attempts: list[Attempt], status: Status
    ) -> Steps[Outcome]:
        """Run each attack whose previous attempt has `status`, on the rest of its budget."""
        record, attempts, examples = image.record, [], {}
        for configured, attempt in zip(self.attacks, previous_attempts, strict=True):
            name = attempt.attack
            if self.threat.targeted and configured.attack.needs_donor and not image.donors:
                message = (
                    f"{name} needs an image that the model labels {record.target}, "
                    "and none of the images under test is one. Give some with --donors."
                )
                attempt = replace(attempt, message=message)
            elif attempt.status == status:
                rng_names = ["again"] * (status == "fooled")
                attempt, examples[name] = yield from self._run_attack(
                    image, configured, attempt, rng_names
                )
            attempts.append(attempt)
        record = merge_attempts(record, attempts)
        return record, examples.get(record.closest.attack) if record.closest else None

    def _run_attack(
        self,
        image: ImageInput,
        configured: ConfiguredAttack,
        previous_attempt: Attempt,
        rng_names: Sequence[str],
    ) -> Steps[tuple[Attempt, Pixels | None]]:
        name, threat = configured.attack.name, self.threat
        if threat.access == "gradients":
            threat = replace(threat, access="scores")
        task = self.create_task(image, threat)
        outcome = (image.gradient_outcomes or {}).get(name)
        if configured.attack.needs_gradients:
            configured = ConfiguredAttack(registry.get_attack("auto", norm=threat.norm), {})
        # The query attack draws the same random numbers as in a run with score access.
        rng = create_rng(self.seed, image.record.id, configured.attack.name, *rng_names)
        search = start_search(configured, task, rng)
        if outcome is not None:
            search = _search_after_gradients(outcome, task, search)
            previous_attempt = replace(
                previous_attempt,
                forward_passes=outcome.forward_count,
                backward_passes=outcome.backward_count,
            )
        if image.known_examples:
            search = _prepend_examples(image.known_examples, task, search)
        if threat.goal.forces_abstention:
            restart_search = partial(start_search, configured, task, rng)
            search = search_for_abstention(search, restart_search, task, rng)
        runner = AttackRunner(task, threat.as_sent(image.pixels), self.policy, previous_attempt)
        generator_class = JpegCandidateGenerator if threat.jpeg else CandidateGenerator
        return runner.run_attack(generator_class(name, search, task))


def _move_into_ball(example: Pixels, task: Task) -> Pixels:
    threat, image = task.threat, task.image
    if task.mask is not None:
        example = np.where(task.mask, to_float(example), image)
    if threat.minimize or threat.is_within_limit(threat.distance(threat.as_sent(example), image)):
        return example
    return threat.project(image, to_float(example) - image)


def _prepend_examples(examples: Sequence[Pixels], task: Task, search: Search) -> Search:
    for example in examples:
        yield _move_into_ball(example, task)
    yield from search


def _search_after_gradients(outcome: GradientOutcome, task: Task, query_search: Search) -> Search:
    """Query the candidates, then run `query_search` if the gradients cannot be trusted."""
    masking, is_confirmed = outcome.masking, False
    untargeted = Criterion(task.label, goal=task.threat.goal).untargeted
    for candidate in outcome.candidates:
        answer = yield _move_into_ball(candidate, task)
        # A targeted attack's candidates may only be misclassified.
        output = ModelOutput(answer.label, answer.scores)
        is_confirmed |= answer.fooled or untargeted.is_adversarial(output)
    # A user's function has no gradients, so they only served to lower the true class.
    has_function = task.threat.goal.function_name is not None
    if outcome.candidates and not (is_confirmed or has_function):
        masking = masking or "candidates that the model does not confirm"
    if masking:
        task.notes["gradient_masking"] = masking
    # A gradient says little about setting a pixel to 0 or 1, as a sparse perturbation does.
    if masking or has_function or task.threat.is_sparse:
        yield from query_search


def merge_attempts(record: Record, attempts: list[Attempt]) -> Record:
    """The record takes the status that is worst for the model."""
    failures = [attempt for attempt in record.untargeted_attempts if attempt.status == "error"]
    worst = min([*attempts, *failures], key=lambda attempt: _STATUS_PRIORITY.index(attempt.status))
    return replace(record, attempts=attempts, status=worst.status, message=worst.message)
