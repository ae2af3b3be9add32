"""The limitations, warnings and gate result that accompany the metrics, as unescaped text."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pinprick.report.formatting import (
    format_count,
    format_distance,
    format_fraction,
    format_percent_range,
    format_rate,
)
from pinprick.runs.run import Run
from pinprick.runs.schema import Header
from pinprick.stats.outcomes import has_unfinished_untargeted_attempt
from pinprick.stats.summary import Gate, Summary

_MAX_LISTED_MESSAGES = 5
_MAX_LISTED_IDS = 3
_MIN_MISLEADING_FRACTION = 0.05
_RUNTIMES_WITH_WEIGHTS = ("ONNX Runtime", "OpenVINO", "PyTorch")


def describe_limitations(header: Header, summary: Summary) -> Iterator[str]:
    """The properties of the run that affect how its metrics must be interpreted."""
    threat = header.threat
    has_weights = header.runtime.startswith(_RUNTIMES_WITH_WEIGHTS) and header.output != "labels"
    if threat.eps is None:
        advice = " A white-box attack (--access gradients) can find far smaller ones."
        yield "Distances are upper bounds: a smaller adversarial perturbation may exist." + (
            advice * (has_weights and threat.access != "gradients")
        )
    elif threat.access == "gradients":
        yield (
            f"{summary.robust_metric_name.capitalize()} is an upper bound, not a certificate: an "
            "adversarial example may exist where none was found."
        )
    else:
        yield (
            f"{summary.robust_metric_name.capitalize()} is an upper bound at this query budget: "
            "an adversarial example may exist where none was found. More queries, or a white-box "
            f"attack{' (--access gradients)' * has_weights}, can give a far lower value."
        )
    if summary.inherited_count:
        yield (
            f"{format_count(summary.inherited_count, 'example')} came from cells of the sweep with "
            "a smaller eps or less access, at no query. This run's costs exclude those images, "
            "so they are not comparable with a separate run's."
        )
    if threat.eps is not None and summary.overall.outcomes.search_kind != "untargeted":
        yield (
            "The untargeted attack at eps has not run on every image, and can give a far lower "
            "value. Run with --fail-under to add it."
        )
    if summary.untargeted_success_count:
        yield (
            f"The untargeted attack at eps fooled "
            f"{format_count(summary.untargeted_success_count, 'more image')}, which lowers "
            f"{summary.robust_metric_name} but does not count as attack success."
        )
    if threat.goal.forces_abstention and summary.off_target_count:
        yield (
            f"{format_count(summary.off_target_count, 'image')} got a wrong label but no "
            f"abstention, which lowers {summary.robust_metric_name} without being a success."
        )
    yield from describe_abstention_limitations(header, summary)
    yield from describe_setting_limitations(header)
    if threat.targeted:
        yield from _describe_targeted_limitations(header, summary)


def describe_abstention_limitations(header: Header, summary: Summary) -> Iterator[str]:
    goal, has_clean_abstention = header.threat.goal, summary.overall.outcomes.abstained.any()
    if has_clean_abstention:
        yield "An image on which the model abstains when clean counts as wrong_when_clean."
    if (goal.declares_abstention or has_clean_abstention) and not goal.forces_abstention:
        yield (
            f"A forced abstention does not lower {summary.robust_metric_name}. To count those too, "
            "use --criterion abstain."
        )


def describe_setting_limitations(header: Header) -> Iterator[str]:
    """The limitations that follow from the settings, whatever the results."""
    threat = header.threat
    checker = "sparse" if threat.is_sparse else "weave"
    if header.mask:
        yield f"Only pixels inside the mask ({header.mask.name}) could change."
    if threat.access == "scores" and all(attack.name != checker for attack in header.attacks):
        yield (
            "The attack trusts the scores, if it uses them: a model that distorts its scores, or "
            "abstains without them, can seem more robust than it is. "
            f"Add --attack {checker}, which checks them."
        )
    if threat.goal.function_name:
        yield (
            f"The function {threat.goal.name} defines success, so a wrong label that it does not "
            "flag lowers no figure but clean accuracy."
        )
    if not header.has_labels:
        yield (
            "There are no true labels, so accuracy is unknown. An attack succeeds when the "
            "prediction differs from the prediction for the clean image."
        )
    if threat.eps is not None and threat.eps - threat.limit > 1e-6:
        yield (
            f"eps {threat.eps:g} lies between two {threat.bit_depth or 8}-bit levels, so "
            f"perturbations of up to {format_distance(threat.limit, threat)} were allowed."
        )
    if threat.max_level is None:
        yield (
            "Pixels were floats, so an example may no longer be adversarial after rounding to "
            "8 bits."
        )
    if len(header.attacks) > 1:
        yield "Each image's result is the worst case over the attacks."
    if header.surrogates:
        yield f"The attacker also had the gradients of {', '.join(header.surrogates)}."
    if header.search_on is not None:
        yield (
            f"The search ran on a copy of the model ({header.search_on}), so per-image query "
            "counts are queries to the copy. Each success was verified on the model itself."
        )


def _describe_targeted_limitations(header: Header, summary: Summary) -> Iterator[str]:
    if summary.off_target_count and header.threat.eps is not None:
        yield (
            f"{format_count(summary.off_target_count, 'image')} did not reach the target class "
            f"but got another incorrect label within eps, which lowers "
            f"{summary.robust_metric_name}."
        )
    if summary.donor_start_count:
        source = f" from {header.donors.name}" if header.donors else ""
        yield (
            f"Donors (images of the target class{source}) were used for "
            f"{format_count(summary.donor_start_count, 'image')}."
        )
    else:
        yield "No donors (images of the target class) were used."


def collect_warnings(run: Run, summary: Summary) -> Iterator[str]:
    """The reasons why `run` is incomplete, if it is, followed by `collect_model_warnings`."""
    if not summary.complete:
        untargeted_count = summary.overall.outcomes.untargeted_unfinished.sum()
        yield (
            f"This run is incomplete, so its rates are given as bounds. Of "
            f"{format_count(summary.image_count, 'image')}: "
            f"{summary.status_counts['not_attacked']:,} not attacked, "
            f"{summary.status_counts['error']:,} ended in an error"
            + f", {untargeted_count:,} with an unfinished untargeted attack"
            * bool(untargeted_count)
            + "."
        )
        yield from _describe_unfinished_images(run)
    yield from collect_model_warnings(run.header, summary)


def collect_model_warnings(header: Header, summary: Summary) -> Iterator[str]:
    """`header.warnings`, followed by what the records reveal about the model."""
    yield from header.warnings
    if summary.is_single_class:
        yield (
            "The model returned only one class in this run. A constant model cannot be fooled, so "
            "check its preprocessing and output, and include images of a second class."
        )
    if masked_count := summary.masking_counts.total():
        signs = ", ".join(f"{sign} on {n:,}" for sign, n in summary.masking_counts.most_common())
        yield (
            f"Gradient masking was detected on {format_count(masked_count, 'image')} ({signs}), "
            "so the query attack finished the search there. An attack adapted to the defense "
            "may find more examples."
        )
    count, attacked_count = summary.misleading_score_count, summary.overall.attacked_count
    if count >= max(2, _MIN_MISLEADING_FRACTION * attacked_count) or 0 < count == attacked_count:
        yield (
            f"The scores were found to mislead on {count:,} of "
            f"{format_count(attacked_count, 'image')}; the search went on by labels there."
        )


def _describe_unfinished_images(run: Run) -> Iterator[str]:
    records = [r for r in run.records if r.status in ("not_attacked", "error") and r.message]
    records += [
        replace(record, message=attempt.message)
        for record in filter(has_unfinished_untargeted_attempt, run.records)
        for attempt in record.untargeted_attempts
        if attempt.message
    ]
    message_counts = Counter(record.message for record in records)
    if len(message_counts) == 1 and any(
        str(records[0].message) in warning for warning in run.header.warnings
    ):
        return
    for message, count in message_counts.most_common(_MAX_LISTED_MESSAGES):
        ids = [record.id for record in records if record.message == message][:_MAX_LISTED_IDS]
        ellipsis = ", ..." if count > len(ids) else ""
        yield f"{format_count(count, 'image')} ({', '.join(ids)}{ellipsis}): {message}"
    if (omitted_count := len(message_counts) - _MAX_LISTED_MESSAGES) > 0:
        yield f"The CSV export lists {format_count(omitted_count, 'more message')}."


def format_gate_result(gate: Gate) -> str:
    rate, name = gate.summary.robust_accuracy, gate.summary.robust_metric_name
    if gate.outcome == "incomplete":
        return (
            f"Gate failed: an incomplete run never passes. Currently {name} is {format_rate(rate)} "
            f"({format_fraction(rate)}; 95% interval {format_percent_range(rate.interval)})."
        )
    threshold = f"{gate.threshold * 100:.12g}%"
    value, low, high = _format_gate_percentages([rate.value, *rate.interval], gate.threshold)
    estimate = f"{name} is {value} ({format_fraction(rate)}; 95% interval {low} to {high})"
    advice = "No number of images would settle it at this rate."
    if gate.required_image_count:
        advice = f"At this rate, {gate.required_image_count:,} images in total would settle it."
    return {
        "passed": f"Gate passed: {estimate}, and the interval meets the required {threshold}.",
        "single_class": "Gate failed: a model that returned only one class never passes.",
        "no_untargeted_attack": "Gate failed: the untargeted attack at eps has not run on every "
        "image. Repeat the same pinprick run command with --fail-under, which resumes the run "
        "and adds it.",
        "below_threshold": f"Gate failed: {estimate}, below the required {threshold}.",
        "inconclusive": f"Gate failed: {estimate}, but the interval extends below the required "
        f"{threshold}. {advice}",
    }[gate.outcome]


def _format_gate_percentages(fractions: list[float], threshold: float) -> list[str]:
    """Uses the fewest decimals that keep each fraction on its side of 0, `threshold` and 1."""
    percentages = np.round(100 * np.array([*fractions, 0, threshold, 1]), 10)
    values, limits = percentages[:-3, None], percentages[-3:]
    decimals = next(
        decimals
        for decimals in range(1, 11)
        if decimals == 10
        or (np.sign(values.round(decimals) - limits) == np.sign(values - limits)).all()
    )
    return [f"{value:.{decimals}f}%" for value in values.round(decimals).flat]
