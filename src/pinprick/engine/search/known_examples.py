"""What earlier runs found: examples to query first, and results that a sweep's cell inherits."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from pinprick.engine.setup.sampling import Sample
from pinprick.errors import InputError
from pinprick.models.fingerprints import compute_fingerprint
from pinprick.pixels import Pixels
from pinprick.runs.run import Run
from pinprick.runs.schema import Attempt, Record, Source
from pinprick.threat import Threat


class KnownExamples:
    """Matched by the clean image's pixels, so that renamed or reordered files still match."""

    def __init__(self, runs: Sequence[Run] = ()) -> None:
        self._runs = runs
        self._by_digest: dict[str, list[tuple[Run, Record]]] = defaultdict(list)
        for run in runs:
            for record in run.records:
                if record.status == "fooled":
                    self._by_digest[record.digest].append((run, record))

    @property
    def sources(self) -> list[Source]:
        return [
            Source(
                name=str(run.directory or "a result in memory"),
                fingerprint=compute_fingerprint(
                    [r.closest.digest for r in run.records if r.status == "fooled" and r.closest]
                ),
            )
            for run in self._runs
        ]

    def check_sample(self, sample: Sample) -> list[str]:
        """Returns a warning if some examples will not be tried; raises if a run shares no image."""
        digests = set(sample.digests.values())
        for run, source in zip(self._runs, self.sources, strict=True):
            if digests.isdisjoint(record.digest for record in run.records):
                raise InputError(
                    f"known_examples={source.name!r} shares no image with this run. Use the same "
                    "data, size, limit and sample_seed."
                )
        for digest in digests & self._by_digest.keys():
            self.load_examples(digest)  # A damaged file is refused before any query.
        untried_count = len(self._by_digest.keys() - digests)
        return [
            f"{untried_count:,} of the {len(self._by_digest):,} images with a known example are "
            "not in this run's sample, so their examples were not tried."
        ] * bool(untried_count)

    def load_examples(self, digest: str) -> list[Pixels]:
        """The most recently listed run's example comes first."""
        matches = self._by_digest.get(digest, [])
        return [run.images.load_example(record.index) for run, record in reversed(matches)]


class WeakerRuns:
    """The cells of a sweep with a smaller radius or less access, on the same model and images."""

    def __init__(self, runs: Sequence[Run], threat: Threat) -> None:
        self._threat = threat
        self._by_index: dict[int, list[tuple[Run, Record]]] = defaultdict(list)
        for run in runs:
            for record in run.records:
                self._by_index[record.index].append((run, record))

    def inherit_success(
        self, record: Record, attack_names: Sequence[str]
    ) -> tuple[Record, Pixels] | None:
        """`record` with a weaker run's verified example, which costs no query."""
        for run, other in self._by_index.get(record.index, []):
            if other.status == "fooled" and (source := other.closest):
                # Queries that this cell has already spent on the image stay counted.
                attempts = record.attempts or [
                    Attempt(attack=n, status="fooled") for n in attack_names
                ]
                inherited = [
                    replace(
                        attempt,
                        status="fooled",
                        queries=0,
                        distance=source.distance,
                        label=source.label,
                        digest=source.digest,
                        trace=[],
                        wrong_label_seen=True,
                        repeats=source.repeats,
                        notes={"inherited": True},
                    )
                    for attempt in attempts
                ]
                record = replace(record, status="fooled", attempts=inherited, message=None)
                return record, run.images.load_example(record.index)
        return None

    def inherit_wrong_label(self, record: Record) -> Record:
        """In a targeted sweep, a wrong label counts in every later cell even without a success."""
        if not any(other.wrong_label_seen for _, other in self._by_index.get(record.index, [])):
            return record
        return replace(
            record, attempts=[replace(a, wrong_label_seen=True) for a in record.attempts]
        )

    def load_near_misses(self, index: int) -> list[Pixels]:
        """Examples that lay beyond a weaker run's radius, but lie within this one's."""
        return [
            run.images.load_near_miss(index)
            for run, record in self._by_index.get(index, [])
            if record.status == "not_found" and record.closest and record.closest.distance
            if self._threat.is_within_limit(record.closest.distance)
        ]
