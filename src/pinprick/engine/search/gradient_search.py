"""Gradient attacks run on whole batches; their candidates then enter the per-image search."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched

from pinprick.attacks.protocol import GradientModel
from pinprick.engine.search.abstention import run_gradient_attack
from pinprick.engine.search.sequence import AttackSequence, ImageInput
from pinprick.engine.setup.sampling import create_rng
from pinprick.errors import InputError, RunStopped

# A backward pass keeps every activation, so memory bounds the batch: 26 images at 224x224.
_MAX_BATCH_VALUES = 4_000_000
_MAX_BATCH_SIZE = 1024


@dataclass(frozen=True)
class GradientSearch:
    model: GradientModel
    batch_size: int | None
    max_batch_size: int
    """Above this, the model would repeat forward passes to save memory, uncounted."""
    on_batch: Callable[[], None]

    def attach_outcomes(
        self, sequence: AttackSequence, images: Iterable[ImageInput], shape: Sequence[int]
    ) -> Iterator[ImageInput]:
        """Yield each image with the outcome of every gradient attack in `sequence`."""
        size = min(_MAX_BATCH_SIZE, max(1, _MAX_BATCH_VALUES // math.prod(shape)))
        for batch in batched(images, min(self.batch_size or size, self.max_batch_size)):
            outcomes = {}
            for attack, options in sequence.attacks:
                if attack.needs_gradients:
                    tasks = [sequence.create_task(image, sequence.threat) for image in batch]
                    rngs = [create_rng(sequence.seed, i.record.id, attack.name) for i in batch]
                    try:
                        search = partial(attack.search, self.model, **options)
                        outcomes[attack.name] = run_gradient_attack(search, tasks, rngs)
                    except InputError:
                        raise
                    except Exception as error:
                        raise RunStopped(
                            f"the attack {attack.name} failed on a batch of {len(batch)} images "
                            f"({type(error).__name__}: {error}). If memory ran out, lower "
                            "--batch-size"
                        ) from error
                    self.on_batch()
            for index, image in enumerate(batch):
                by_attack = {name: results[index] for name, results in outcomes.items()}
                yield image._replace(gradient_outcomes=by_attack)
