"""Runs constructed without a model, so that every metric has a known value."""

from dataclasses import dataclass

import numpy as np

from pinprick.pixels import Layout, compute_digest
from pinprick.runs.run import Run
from pinprick.runs.schema import AttackChoice, Attempt, Header, QueryCounts, Record, Source
from pinprick.threat import Threat

LINF_THREAT = Threat(eps=8 / 255)


@dataclass(frozen=True)
class NoiseImageStore:
    """Seeded uniform noise, the worst case for image compression."""

    shape: tuple[int, int, int]

    def load_original(self, index):
        return np.random.default_rng(index).integers(8, 248, self.shape, dtype=np.uint8)

    def load_example(self, index):
        signs = np.random.default_rng([index, 1]).integers(0, 2, self.shape, dtype=np.uint8)
        return self.load_original(index) + 16 * signs - 8


def make_success(queries, distance=8 / 255, attack="weave", label=1, **fields):
    fields = {"spent": queries, "wrong_label_seen": True, **fields}
    return Attempt(
        attack=attack, status="fooled", queries=queries, distance=distance, label=label, **fields
    )


def make_failure(queries=100, attack="weave", **fields):
    return Attempt(attack=attack, status="not_found", queries=queries, spent=queries, **fields)


def make_record(*attempts, **fields):
    """Keyword arguments for `Record`. Pass `status` if there are no `attempts`."""
    statuses = {attempt.status for attempt in attempts}
    status = "fooled" if "fooled" in statuses else "not_found"
    return {"label": 0, "prediction": 0, "status": status, "attempts": list(attempts), **fields}


MISCLASSIFIED_RECORD = make_record(status="wrong_when_clean", prediction=2)


def make_run(
    record_fields, threat=LINF_THREAT, attacks=("weave",), budget=100, shape=(3, 8, 8), **header
):
    image_store = NoiseImageStore(shape)
    digest_store = NoiseImageStore((1, 4, 4))
    records = [
        Record(
            **{
                "index": i,
                "id": f"{i}.png",
                "digest": compute_digest(digest_store.load_original(i)).hex(),
                **fields,
            }
        )
        for i, fields in enumerate(record_fields)
    ]
    fields = {
        "created": "2027-01-01T12:00:00+00:00",
        "versions": {"pinprick": "0.1.0"},
        "command": ["pinprick", "run", "model.onnx", "my photos"],
        "model": Source(name="model.onnx", fingerprint="m"),
        "runtime": "ONNX Runtime",
        "output": "logits",
        "data": Source(name="my photos", fingerprint="d"),
        "shape": shape,
        "layout": Layout("nhwc", "uint8", 255),
        "has_labels": True,
        "indices": list(range(len(records))),
        "threat": threat,
        "attacks": [AttackChoice(name=name) for name in attacks],
        "budget": budget,
        "seed": 0,
        "queries": QueryCounts(
            clean=len(records),
            attack=sum(a.spent for r in records for a in r.attempts),
            verification=sum(r.status == "fooled" for r in records),
        ),
    }
    return Run(Header(**fields | header), records, image_store)


def make_eight_image_run(**settings):
    """One misclassified clean image, three successes and four failures."""
    attempts = [make_success(1), make_success(10, label=2), make_success(70), *[make_failure()] * 4]
    return make_run([MISCLASSIFIED_RECORD, *map(make_record, attempts)], **settings)


def make_random_run(
    image_count, class_count=10, median_queries=60, seed=0, budget=1000, **settings
):
    """A run of `image_count` images with log-normally distributed query counts."""
    rng = np.random.default_rng(seed)
    records = []
    for _ in range(image_count):
        label = int(rng.integers(class_count))
        wrong_label = (label + int(rng.integers(1, class_count))) % class_count
        queries = 1 + int(rng.lognormal(np.log(median_queries), 2))
        if rng.random() < 0.1:
            records.append(
                make_record(status="wrong_when_clean", label=label, prediction=wrong_label)
            )
            continue
        attempt = make_success(queries, label=wrong_label)
        if queries > budget:
            attempt = make_failure(
                budget, distance=int(rng.integers(9, 40)) / 255, label=wrong_label
            )
        records.append(make_record(attempt, label=label, prediction=label))
    names = [f"class number {i}" for i in range(class_count)]
    return make_run(records, budget=budget, classes=names, **settings)


INJECTION_STRINGS = [
    "<script>alert(1)</script>",
    '"><img src=//x.invalid onerror=alert(1)>',
    "=1+1",
    "../x",
    "猫",
    "a|b `c` *d* [e](http://x.invalid) @f $g$",
    "\x1b[2J\u202egnp\n# h\udce9",
]


def make_injection_run():
    """A run in which every user-supplied string contains markup or control characters."""
    payload = " ".join(INJECTION_STRINGS)
    records = [
        make_record(
            make_success(i + 1, label=(i + 1) % len(INJECTION_STRINGS), attack=attack),
            label=i,
            prediction=i,
            id=name,
        )
        for i, (name, attack) in enumerate(
            zip(INJECTION_STRINGS, [payload, "weave"] * 4, strict=False)
        )
    ]
    return make_run(
        [*records, make_record(status="error", id=payload, message=payload)],
        attacks=(payload, "weave"),
        classes=INJECTION_STRINGS,
        model=Source(name=payload, fingerprint="m"),
        data=Source(name=payload, fingerprint="d"),
        command=["pinprick", "run", *INJECTION_STRINGS[:-1]],
        warnings=[payload],
        notices=[payload],
    )
