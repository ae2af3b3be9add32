"""The sections of a run's summary, shared by the text, Markdown and HTML formats.

All strings are unescaped and may contain user-supplied names: each format escapes them.
"""

import math
import shlex
from collections.abc import Iterator
from typing import NamedTuple

from pinprick.report.formatting import (
    format_ball,
    format_count,
    format_distance,
    format_fraction,
    format_mean,
    format_percent,
    format_percent_range,
    format_queries,
    format_rate,
    format_seconds,
)
from pinprick.runs.schema import Header, MaskSummary
from pinprick.stats.intervals import Median, Rate
from pinprick.stats.summary import AttackMetrics, Summary
from pinprick.threat import NORMS, Goal, Threat

ACCESS_TITLES = {"label": "decision-based", "scores": "score-based", "gradients": "white-box"}
_ATTACKER_KNOWLEDGE = {
    "label": "sees only the predicted label",
    "scores": "sees the output scores",
    "gradients": "has the model's gradients",
}
_QUERY_PURPOSE_TITLES = {
    "clean": "clean pass",
    "probes": "determinism checks",
    "attack": "attack",
    "surplus": "batched after a success",
    "verification": "verification",
    "untargeted": "untargeted attack for the gate",
    "retries": "retries and interrupted work",
}


class MetricRow(NamedTuple):
    name: str
    value: str
    sample: str
    """The images that the metric is computed over, such as "7 of 8 images"."""
    interval: str = ""


class Table(NamedTuple):
    column_names: list[str]
    rows: list[list[str]]


def format_headline(header: Header, summary: Summary) -> str:
    """One sentence with the access level, success rate, perturbation limit and query budget."""
    threat, success = header.threat, summary.overall.success
    if success.of == 0:
        reason = "classified correctly" if summary.complete else "ready to be attacked"
        images = format_count(summary.image_count, "image")
        return f"Nothing was attacked: of {images}, none was {reason}."
    example_kind = "targeted adversarial" if threat.targeted else "adversarial"
    examples = f"{example_kind} examples"
    if threat.goal.forces_abstention:
        examples = "perturbations that force an abstention"
    elif threat.goal.name != "top-1":
        examples += f" (criterion {threat.goal.name})"
    qualifier = "" if summary.complete else "at least "
    image_noun = "correctly classified image" if header.has_labels else "image"
    norm_title, median = NORMS[threat.norm].title, summary.overall.median_distance
    if threat.eps is not None and threat.is_sparse:
        size = format_distance(threat.limit, threat)
        perturbation = (
            f"changing at most {size}"
            if threat.norm == "l0"
            else f"with one square patch of side {size}"
        )
    elif threat.eps is not None:
        perturbation = (
            f"within an {norm_title} ball of radius {format_distance(threat.limit, threat)}"
        )
    elif median and math.isfinite(median.value):
        measure = norm_title if threat.norm == "patch" else f"{norm_title} perturbation"
        perturbation = f"with a median {measure} of {format_distance(median.value, threat)}"
    else:
        perturbation = "with a perturbation of any size"
    perturbation += " inside the mask" * (header.mask is not None)
    budget = f" and using at most {format_queries(summary.overall.outcomes.budget)} per image"
    if summary.inherited_count:
        budget += " in each cell of a sweep"
    return (
        f"An attacker who {_ATTACKER_KNOWLEDGE[threat.access]} found {examples} for "
        f"{qualifier}{format_percent(success.bounds[0])} of "
        f"{format_count(success.max_denominator, image_noun)}, {perturbation}"
        f"{budget * (threat.access != 'gradients')}."
    )


def build_metric_rows(header: Header, summary: Summary) -> list[MetricRow]:
    """The metrics that have a confidence interval."""
    rows, goal = [], header.threat.goal
    if summary.clean_accuracy is not None:
        name = f"Clean {goal.name} accuracy" if goal.top_k > 1 else "Clean accuracy"
        rows.append(_build_rate_row(name, summary.clean_accuracy))
    abstention_rate = summary.overall.outcomes.compute_abstention_rate()
    if abstention_rate.count or goal.declares_abstention or goal.forces_abstention:
        rows.append(_build_rate_row("Clean abstention rate", abstention_rate))
    if header.threat.eps is not None:
        rows.append(
            _build_rate_row(summary.robust_metric_name.capitalize(), summary.robust_accuracy)
        )
    sample_noun = "correctly classified" if header.has_labels else "images"
    rows.append(_build_rate_row("Attack success", summary.overall.success, sample_noun))
    if summary.overall.median_distance is not None:
        rows.append(_build_median_row(summary.overall.median_distance, header.threat))
    return rows


def _build_rate_row(name: str, rate: Rate, sample_noun: str = "images") -> MetricRow:
    sample = f"{format_fraction(rate)} {sample_noun}"
    if not rate.is_final:
        sample += f", {rate.pending_count + rate.unclassified_count:,} unknown"
    return MetricRow(name, format_rate(rate), sample, format_percent_range(rate.interval))


def _build_median_row(median: Median, threat: Threat) -> MetricRow:
    low, high = median.interval
    if math.isinf(high):
        interval = "" if math.isinf(low) else f"{format_distance(low, threat)} or more"
    else:
        interval = f"{format_distance(low, threat)} to {format_distance(high, threat)}"
    images = format_count(median.sample_size, "attacked image")
    sample = f"{NORMS[threat.norm].title}, over {images}"
    return MetricRow("Median distance", format_distance(median.value, threat), sample, interval)


def build_cost_rows(metrics: AttackMetrics) -> list[MetricRow]:
    outcomes = metrics.outcomes
    if outcomes.is_white_box:
        return []
    success_count = int((outcomes.success & outcomes.has_query_cost).sum())
    scope = " in this cell" if outcomes.inherited.any() else ""
    successes = format_count(success_count, "success", "successes") + scope
    images = format_count(int(outcomes.has_query_cost.sum()), "attacked image") + scope
    median = f", median {metrics.median_queries:,g}" if success_count else ""
    failure_cost = f"a failure counted as {outcomes.budget:,}"
    if outcomes.attack_count > 1:
        total_queries = format_mean(metrics.mean_total_queries)
        return [
            MetricRow("Mean total queries", total_queries, f"of all attacks, over {successes}"),
            MetricRow(
                "Mean total cost", format_mean(metrics.mean_cost), f"over {images}, {failure_cost}"
            ),
        ]
    return [
        MetricRow("Mean queries", format_mean(metrics.mean_queries), f"over {successes}{median}"),
        MetricRow("Mean cost", format_mean(metrics.mean_cost), f"over {images}, {failure_cost}"),
    ]


def build_attack_table(header: Header, summary: Summary) -> Table | None:
    """One row per attack, or None if the run has only one attack."""
    if len(summary.attacks) == 1:
        return None
    column_names = ["Attack", "Success", "Fooled", "95% interval"]
    has_cost = header.threat.access != "gradients"
    column_names += ["Mean queries", "Mean cost"] * has_cost
    rows = []
    for name, metrics in summary.attacks.items():
        rate = metrics.success
        row = [name, format_rate(rate), format_fraction(rate), format_percent_range(rate.interval)]
        row += [format_mean(metrics.mean_queries), format_mean(metrics.mean_cost)] * has_cost
        if metrics.median_distance is not None:
            row.append(format_distance(metrics.median_distance.value, header.threat))
        rows.append(row)
    return Table(column_names + ["Median distance"] * header.threat.minimize, rows)


def describe_settings(header: Header) -> dict[str, str]:
    channel_count, height, width = header.shape
    output = "one two-class score, as " * header.two_class_score + header.output
    attack_names = ", ".join(attack.name for attack in header.attacks)
    budget_unit = "image and attack" if len(header.attacks) > 1 else "image"
    model_options = ", ".join(f"{name}={value}" for name, value in header.model_options.items())
    budget = f"{format_queries(header.budget)} per {budget_unit}"
    if header.threat.access == "gradients":
        budget = f"up to {budget} to confirm examples or bypass masked gradients"
    known_runs = ", ".join(source.name for source in header.known_examples)
    return {
        "Model": f"{header.model.name} ({header.runtime}; returns {output}; fingerprint "
        f"{get_short_fingerprint(header)})",
        **({"Model options": model_options} if model_options else {}),
        "Data": f"{header.data.name}: {format_count(len(header.indices), 'image')}, attacked at "
        f"{height}x{width} with {format_count(channel_count, 'channel')}",
        "Threat": describe_threat(header.threat),
        **({"Tag": header.classes[1]} if "tag" in header.model_options and header.classes else {}),
        **({"Mask": describe_mask(header.mask)} if header.mask else {}),
        "Attack": f"{attack_names}; {budget}; {describe_seeds(header)}",
        **({"Known examples": f"from {known_runs}"} if known_runs else {}),
    }


def describe_seeds(header: Header) -> str:
    sample_seed = header.get_sample_seed()
    return f"seed {header.seed}" + f", sample seed {sample_seed}" * (sample_seed != header.seed)


def describe_mask(mask: MaskSummary) -> str:
    return f"{mask.name}: on average {format_percent(mask.coverage)} of the pixels may change"


def get_short_fingerprint(header: Header) -> str:
    """Distinguishes two models that have the same file name."""
    return header.model.fingerprint[:8]


def describe_attack_options(header: Header) -> dict[str, str]:
    """Omits options that are None, for which the attack chooses a value."""
    options_by_attack = {
        attack.name: ", ".join(
            f"{name}={value}" for name, value in attack.options.items() if value is not None
        )
        for attack in header.attacks
    }
    return {name: options for name, options in options_by_attack.items() if options}


def describe_threat(threat: Threat) -> str:
    parts = [
        format_ball(threat) + " (minimised)" * threat.minimize,
        "targeted" if threat.targeted else "untargeted",
        ACCESS_TITLES[threat.access],
        f"{threat.max_level.bit_length()}-bit pixels" if threat.max_level else "float pixels",
        *describe_goal(threat.goal),
    ]
    return ", ".join(parts)


def describe_goal(goal: Goal) -> Iterator[str]:
    """Yields nothing for the default goal."""
    if goal.function_fingerprint:
        yield f"criterion {goal.name} (code {goal.function_fingerprint[:8]})"
    elif goal.name != "top-1":
        yield f"criterion {goal.name}"
    if goal.threshold is not None:
        yield f"threshold {goal.threshold}"
    if goal.min_confidence is not None:
        yield f"abstains below confidence {goal.min_confidence}"
    if goal.abstain_labels:
        yield f"abstains with {' or '.join(map(repr, goal.abstain_labels))}"


def count_queries_by_purpose(header: Header) -> dict[str, int]:
    """The nonzero terms of `header.queries.total`, keyed by display title."""
    counts = {title: getattr(header.queries, key) for key, title in _QUERY_PURPOSE_TITLES.items()}
    return {title: count for title, count in counts.items() if count}


def describe_resource_usage(header: Header) -> dict[str, str]:
    terms = ", ".join(
        f"{title} {count:,}" for title, count in count_queries_by_purpose(header).items()
    )
    rows = {"Queries": f"{header.queries.total:,} in total" + (f": {terms}" if terms else "")}
    if header.search_on is not None:
        rows["Search copy"] = f"{header.queries.search_copy:,} more went to {header.search_on}"
    if (queries := header.queries).forward_passes:
        rows["Passes"] = (
            f"{queries.forward_passes:,} forward and {queries.backward_passes:,} backward, "
            "which are not queries"
        )
    rows["Time"] = format_elapsed_time(header)
    return rows


def format_elapsed_time(header: Header) -> str:
    text = (
        f"{format_seconds(header.seconds)}, of which "
        f"{format_seconds(header.model_seconds)} in the model"
    )
    if header.surrogates:
        text += f" and {format_seconds(header.surrogate_seconds)} in surrogates"
    return text


def format_command(header: Header) -> str | None:
    return shlex.join(header.command) if header.command else None
