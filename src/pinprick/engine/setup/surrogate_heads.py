"""Matches each surrogate to the model's classes, using only the clean pass."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from pinprick.attacks.surrogates import PrototypeHead, Surrogate, SurrogateNetwork
from pinprick.engine.config import RunModels
from pinprick.engine.search.donors import LazyImages
from pinprick.engine.setup.sampling import Sample
from pinprick.labels import ABSTAIN, Label
from pinprick.models.fingerprints import compute_fingerprint
from pinprick.runs.schema import SurrogateHeads

_MAX_IMAGES_PER_CLASS, _IMAGE_COUNT = 16, 1000
# A surrogate with the model's classes agrees with it far more than this, after chance correction.
_MIN_AGREEMENT = 0.3
_MIN_IMAGES_TO_REJECT = 4
# Larger integer labels are identifiers, not indices.
_MAX_CLASS_COUNT = 100_000

type Predictions = Mapping[int, Label]


def plan_heads(
    sample: Sample,
    predictions: Predictions,
    donors: Sample | None,
    donor_predictions: Predictions,
    class_count: int | None,
) -> SurrogateHeads:
    """Choose the images that the heads are fitted on. A resumed run keeps its first choice."""
    counts: Counter[Label] = Counter()
    seen_count = len({*predictions.values(), *donor_predictions.values()})
    max_count = min(1 + _IMAGE_COUNT // max(1, seen_count), _MAX_IMAGES_PER_CLASS)

    def select_examples(source: Sample | None, labels: Predictions) -> list[tuple[int, Label]]:
        examples = []
        for index in source.order if source else ():
            if (label := labels.get(index, ABSTAIN)) != ABSTAIN and counts[label] < max_count:
                counts[label] += 1
                examples.append((index, label))
        return examples

    examples = select_examples(sample, predictions)
    donor_examples = select_examples(donors, donor_predictions)
    digests = [sample.digests[index] for index, _ in examples]
    digests += [donors.digests[index] for index, _ in donor_examples] if donors else []
    return SurrogateHeads(
        examples=examples,
        donor_examples=donor_examples,
        class_count=class_count,
        fingerprint=compute_fingerprint(digests, examples, donor_examples),
    )


def fit_surrogates(
    models: RunModels,
    plan: SurrogateHeads | None,
    sample: Sample,
    donors: Sample | None,
) -> list[Surrogate]:
    """Give a head to each network whose outputs are not the model's classes."""
    if plan is None or not plan.examples:
        return [Surrogate(network) for network in models.surrogates]
    if plan.fingerprint in models.fitted_surrogates:
        return models.fitted_surrogates[plan.fingerprint]
    sources = [(sample, index) for index, _ in plan.examples]
    sources += [(donors, index) for index, _ in plan.donor_examples] if donors else []
    images = LazyImages(lambda i: sources[i][0].data.load_image(sources[i][1]), range(len(sources)))
    labels = [label for _, label in (*plan.examples, *plan.donor_examples)]
    indices = [label for label in labels if isinstance(label, int)]
    index_count = plan.class_count or max(indices, default=0) + 1
    are_indices = len(indices) == len(labels) and max(indices) < index_count <= _MAX_CLASS_COUNT

    def fit_surrogate(network: SurrogateNetwork) -> Surrogate:
        logits = np.nan_to_num(network.compute_logits(images), posinf=0, neginf=0)
        count = logits.shape[1]
        if are_indices and count >= index_count and plan.class_count in (None, count):
            agreement = (np.mean(logits.argmax(axis=1) == labels) * count - 1) / (count - 1)
            # A head needs two classes, and rejecting the network's own needs a few images.
            is_only_option = len(set(labels)) == 1 and plan.class_count == count
            if agreement >= _MIN_AGREEMENT or is_only_option or len(labels) < _MIN_IMAGES_TO_REJECT:
                return Surrogate(network)
        return Surrogate(network, PrototypeHead(logits, labels, index_count * are_indices or None))

    models.fitted_surrogates[plan.fingerprint] = list(map(fit_surrogate, models.surrogates))
    return models.fitted_surrogates[plan.fingerprint]


def describe_heads(surrogates: Sequence[Surrogate]) -> Iterator[str]:
    if heads := {s.network.name: s.head for s in surrogates if s.head}:
        class_count = max(len(head.columns) for head in heads.values())
        yield (
            f"These surrogates do not predict the model's classes, so each got a prototype head "
            f"for the {class_count:,} seen in the clean pass: {', '.join(heads)}."
        )
