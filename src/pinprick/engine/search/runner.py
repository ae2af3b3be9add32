"""One attack on one image: the budget, the answer cache and the best adversarial example."""

from collections import deque
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from pinprick.attacks.protocol import SUSPEND, Answer, Task
from pinprick.engine.querying.jobs import QueryRequest, Steps
from pinprick.engine.querying.output_parser import NotAClassError
from pinprick.engine.querying.ranking import RankedReply
from pinprick.engine.search.candidates import AttackError, CandidateGenerator
from pinprick.engine.search.outages import AbstentionLog
from pinprick.engine.search.verification import (
    Verdict,
    VerificationPolicy,
    check_control,
    verify_example,
)
from pinprick.errors import ModelError
from pinprick.labels import ABSTAIN, Label, ModelOutput, Reply
from pinprick.pixels import Pixels, compute_digest
from pinprick.runs.schema import Attempt, Status
from pinprick.runs.serialization import to_json_value
from pinprick.threat import Criterion

_MAX_CONSECUTIVE_CACHE_HITS = 2000
_MAX_PENDING_EXAMPLES = 8
_NOISE_REPEATS = 8
_NOTE_DECIMALS = 3


class AdversarialExample(NamedTuple):
    pixels: Pixels
    distance: float
    label: Label
    notes: dict[str, Any]
    repeat_count: int = 0


class AttackRunner:
    def __init__(
        self, task: Task, original: Pixels, policy: VerificationPolicy, previous_attempt: Attempt
    ) -> None:
        """`previous_attempt` holds the queries that this attack has already spent on the image."""
        self._task, self._threat, self._original, self._policy = task, task.threat, original, policy
        self._criterion = Criterion(task.label, task.target, task.threat.goal)
        self._has_scores = task.threat.access != "label"
        # With the default criterion, the top two classes determine the answer.
        is_default = self._criterion == Criterion(task.label)
        self._uses_ranking = is_default and policy.parser.kind != "labels"
        self._cache: dict[bytes, tuple[Any, ...]] = {}
        """Each answer as a plain tuple, which the garbage collector soon stops traversing."""
        if not self._has_scores and not self._policy.is_randomized:
            self._cache[compute_digest(original)] = False, task.label

        self._query_count, self._surplus_count = previous_attempt.spent, previous_attempt.surplus
        self._verification_count = previous_attempt.verification
        self._is_inconsistent = previous_attempt.inconsistent
        self._previous_attempt = previous_attempt
        self._cache_hit_count = 0
        self._success_query: int | None = None
        self._is_done = self._wrong_label_seen = self._needs_control = False
        self._abstentions = AbstentionLog(policy.parser, policy.is_randomized)
        self._trace: list[tuple[int, float]] = []
        self._verified: AdversarialExample | None = None
        self._pending: deque[AdversarialExample] = deque(maxlen=_MAX_PENDING_EXAMPLES)

    def run_attack(self, candidates: CandidateGenerator) -> Steps[tuple[Attempt, Pixels | None]]:
        failure: Exception | None = None
        answer: Answer | list[Answer] | None = None
        try:
            while (
                not self._is_done
                and self._query_count < self._task.budget
                and self._cache_hit_count < _MAX_CONSECUTIVE_CACHE_HITS
                and (candidate := candidates.generate_next(answer)) is not None
            ):
                self._cache_hit_count += 1
                if candidate is SUSPEND:
                    answer = None
                    yield QueryRequest((), ())
                elif candidate.ndim == 4:
                    answer = yield from self._query_stack(candidate)
                elif (key := compute_digest(candidate)) in self._cache:
                    answer = Answer(*self._cache[key])
                else:
                    reply: Any
                    (reply,) = yield QueryRequest((candidate,), (key,), True, True)
                    if type(reply) is not tuple:
                        answer = yield from self._process_reply(candidate, key, reply)
                    elif not (answer := self._process_unchanged_label(key, reply)):
                        answer = yield from self._process_reply(candidate, key, reply[0])
            yield from self._verify_pending()
            yield from self._check_for_outage()
        except (ModelError, AttackError) as error:
            failure = error
        finally:
            candidates.close()
        return self._build_attempt(candidates.attack_name, failure)

    def _process_unchanged_label(self, cache_key: bytes, reply: RankedReply) -> Answer | None:
        """The fast path of `_process_reply`, for most queries. None if it does not apply."""
        scores, label, runner_up = reply
        if label != self._task.label or not self._uses_ranking:
            return None
        self._query_count += 1
        self._cache_hit_count = 0
        fields: tuple[Any, ...] = False, label, None, None
        if self._has_scores:
            logits = self._policy.parser.convert_to_logits(scores)
            fields = False, label, logits, logits.item(label) - logits.item(runner_up)
        if not self._policy.is_randomized:
            self._cache[cache_key] = fields
        return tuple.__new__(Answer, fields)

    def _query_stack(self, stack: Pixels) -> Steps[list[Answer]]:
        keys = [compute_digest(pixels) for pixels in stack]
        answers = [Answer(*self._cache[key]) if key in self._cache else None for key in keys]
        # Only the first of equal candidates is sent, unless the model is randomised.
        first_index = {key: index for index, key in reversed(list(enumerate(keys)))}
        sources = (
            range(len(keys)) if self._policy.is_randomized else [first_index[key] for key in keys]
        )
        unsent = [i for i, source in enumerate(sources) if source == i and not answers[i]]
        if unsent := unsent[: self._task.budget - self._query_count]:
            replies = yield QueryRequest(
                [stack[i] for i in unsent], [keys[i] for i in unsent], True
            )
            for i, reply in zip(unsent, replies, strict=True):
                if self._is_done:
                    self._surplus_count += 1
                else:
                    answers[i] = yield from self._process_reply(stack[i], keys[i], reply)
        # An answer is missing only if the search is over.
        return [answer for source in sources if (answer := answers[source])]

    def _process_reply(self, pixels: Pixels, cache_key: bytes, reply: Reply) -> Steps[Answer]:
        """Count one query; verify and store `pixels` if it is the closest adversarial example."""
        self._query_count += 1
        self._cache_hit_count = 0
        output = self._policy.parser.parse_reply(reply, self._has_scores)
        answer = self._create_answer(output)
        self._needs_control |= self._policy.is_unconfirmed_class(output.label)
        self._log_abstention(pixels, reply, answer)
        if answer.fooled:
            answer = yield from self._update_best_example(pixels, answer)
        elif self._criterion.is_specific and not self._wrong_label_seen:
            yield from self._verify_wrong_label(pixels, output)
        if not self._policy.is_randomized:
            self._cache[cache_key] = tuple(answer)
        return answer

    def _log_abstention(self, pixels: Pixels, reply: Reply, answer: Answer) -> None:
        if answer.label == ABSTAIN and not answer.fooled:
            self._abstentions.add_abstention(pixels, reply, self._query_count)

    def _create_answer(self, output: ModelOutput) -> Answer:
        margin = self._criterion.compute_margin(output) if self._has_scores else None
        return Answer(self._criterion.is_adversarial(output), output.label, output.scores, margin)

    def _update_best_example(self, pixels: Pixels, answer: Answer) -> Steps[Answer]:
        """The first example inside the ball is verified at once; others wait until the end."""
        distance = self._threat.distance(pixels, self._original)
        if self._trace and distance >= self._trace[-1][1]:
            return answer
        example = AdversarialExample(pixels.copy(), distance, answer.label, dict(self._task.notes))
        is_inside = self._threat.is_within_limit(distance)
        if is_inside and (self._verified is None or self._policy.is_randomized):
            answer = yield from self._verify_and_store(example, not self._policy.uses_search_copy)
            if not answer.fooled:
                return answer
            self._success_query = self._success_query or self._query_count
            self._is_done = not self._threat.minimize
        else:
            self._pending.append(example)
        self._trace.append((self._query_count, distance))
        return answer

    def _verify_wrong_label(self, pixels: Pixels, output: ModelOutput) -> Steps[None]:
        """A wrong label other than the target is no success, but lowers robust accuracy."""
        criterion = self._criterion.untargeted
        if criterion.is_adversarial(output) and self._threat.is_within_limit(
            self._threat.distance(pixels, self._original)
        ):
            verdict = yield from self._repeat_query(pixels, output.label, criterion)
            self._wrong_label_seen = verdict.is_adversarial

    def _verify_and_store(self, example: AdversarialExample, flag_mismatch: bool) -> Steps[Answer]:
        """Returns the verified answer. With `flag_mismatch`, a failure means randomness."""
        is_adversarial, replies, _ = yield from self._repeat_query(
            example.pixels, example.label, self._criterion
        )
        outputs = (self._policy.parser.parse_reply(reply, self._has_scores) for reply in replies)
        answer = next(a for a in map(self._create_answer, outputs) if a.fooled == is_adversarial)
        if is_adversarial:
            self._verified = example._replace(label=answer.label, repeat_count=len(replies))
            self._pending.clear()
        elif flag_mismatch:
            self._mark_randomized()
        if not self._policy.uses_search_copy:
            self._log_abstention(example.pixels, replies[0], answer)
        return answer

    def _mark_randomized(self) -> None:
        self._is_inconsistent, self._policy = True, replace(self._policy, is_randomized=True)
        self._cache.clear()

    def _repeat_query(self, pixels: Pixels, label: Label, criterion: Criterion) -> Steps[Verdict]:
        control = self._original if self._policy.is_unconfirmed_class(label) else None
        verdict = yield from verify_example(pixels, criterion, self._policy, control)
        self._verification_count += verdict.query_count
        return verdict

    def _verify_pending(self) -> Steps[None]:
        """Verify the closest examples, wherever a single reply cannot be trusted."""
        policy = self._policy
        # A minimised example lies on the boundary, where float error or noise can flip its label.
        # Noise in scores shows in the clean pass, but noise behind a label shows only here.
        may_hide_noise = policy.parser.kind == "labels" and not policy.uses_search_copy
        while self._verified is not None and self._pending:
            example = self._pending.pop()
            if not (yield from self._verify_and_store(example, False)).fooled and may_hide_noise:
                yield from self._detect_noise(example.pixels)
        # Even beyond eps, a distance must not rest on a search copy or on chance.
        while self._pending and (self._policy.is_randomized or policy.uses_search_copy):
            pixels, _, label, *_ = self._pending[-1]
            if (yield from self._repeat_query(pixels, label, self._criterion)).is_adversarial:
                break
            self._pending.pop()

    def _check_for_outage(self) -> Steps[None]:
        """The budget may have been spent on error replies, and then nothing was tested."""
        repeats = [] if self._is_done else self._abstentions.select_repeats()
        if repeats or (self._needs_control and self._verified is None):
            control_count = yield from check_control(self._original, self._criterion, self._policy)
            self._verification_count += control_count
        if repeats:
            self._verification_count += len(repeats)
            yield from self._abstentions.check_repeats(repeats)

    def _detect_noise(self, pixels: Pixels) -> Steps[None]:
        """Mark the model as randomised if equal images in one request get different labels."""
        if not self._policy.is_randomized:
            replies = yield QueryRequest(
                [pixels] * _NOISE_REPEATS, [compute_digest(pixels)] * _NOISE_REPEATS
            )
            self._verification_count += len(replies)
            if len(set(map(self._policy.parser.parse_label, replies))) > 1:
                self._mark_randomized()

    def _build_attempt(
        self, attack_name: str, failure: Exception | None
    ) -> tuple[Attempt, Pixels | None]:
        message = None if failure is None else str(failure)
        success = None if message else self._verified
        status: Status = "error" if message else "fooled" if success else "not_found"
        closest = success or (self._pending[-1] if self._pending and not message else None)
        notes = closest.notes if closest else self._task.notes
        attempt = replace(
            self._previous_attempt,
            attack=attack_name,
            status=status,
            queries=self._success_query if success and self._success_query else self._query_count,
            spent=self._query_count,
            surplus=self._surplus_count,
            verification=self._verification_count,
            distance=closest and closest.distance,
            label=closest and closest.label,
            digest=compute_digest(closest.pixels).hex() if closest else None,
            trace=[step for step in self._trace if closest and step[1] >= closest.distance],
            wrong_label_seen=self._wrong_label_seen or success is not None,
            repeats=closest.repeat_count if closest else 0,
            inconsistent=self._is_inconsistent,
            message=message,
            invalid_reply=isinstance(failure, NotAClassError),
            notes=to_json_value({key: _round_note(note) for key, note in notes.items()}),
        )
        return attempt, closest.pixels if closest else None


def _round_note(note: Any) -> Any:
    is_float_array = isinstance(note, np.ndarray) and note.dtype.kind == "f"
    return note.astype(np.float64).round(_NOTE_DECIMALS) if is_float_array else note
