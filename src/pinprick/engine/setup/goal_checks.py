"""Checking the criterion's options against what the clean pass shows about the model."""

from collections.abc import Iterator, Sized

from pinprick.engine.querying.output_parser import OutputParser
from pinprick.engine.setup.output_profile import OutputProfile
from pinprick.errors import InputError
from pinprick.threat.criteria import compute_logit_threshold


def check_goal(
    parser: OutputParser, profile: OutputProfile, names: Sized | None, is_remote: bool
) -> None:
    """Raises `InputError` for an option that cannot be met, or that has no effect on this model."""
    goal, class_count = parser.goal, profile.count_classes(parser.kind)
    if goal.threshold is not None:
        _check_threshold(parser, profile)
    known_count = class_count or len(names or ())
    if goal.top_k > 1 and 0 < known_count <= goal.top_k:
        raise InputError(
            f"criterion={goal.name!r} always holds all {known_count} classes of the model. Use a k "
            "below the number of classes."
        )
    if goal.top_k > profile.max_score_count > 0:
        raise InputError(
            f"criterion={goal.name!r}: the model's replies list at most {profile.max_score_count} "
            "classes. Return more classes (--top-k, for a Hugging Face endpoint), or use a lower k."
        )
    if goal.min_confidence and class_count and goal.min_confidence <= 1 / class_count:
        raise InputError(
            f"min_confidence={goal.min_confidence:g} has no effect, since the highest of "
            f"{class_count} probabilities is at least {1 / class_count:.3g}. Raise it."
        )
    # A server can abstain on perturbed images in ways that no clean reply shows.
    may_omit_scores = is_remote or profile.has_replies_without_scores
    if goal.forces_abstention and not (
        goal.declares_abstention or is_remote or profile.empty_count
    ):
        raise InputError(
            "criterion='abstain': no reply of the model is an abstention. Give abstain_labels or "
            "min_confidence; for a function that returns None, give abstain_labels=[None]."
        )
    if class_count is None:
        return
    classes = {label for label in goal.abstain_classes if label in range(class_count)}
    if class_count - len(classes) < 2 - goal.forces_abstention:
        raise InputError(
            f"abstain_labels={list(goal.abstain_labels)} leaves {class_count - len(classes)} of "
            f"the model's {class_count} classes, so no wrong class exists. List fewer labels."
        )
    for name in filter(None, goal.abstain_labels):
        label = parser.resolve_name(name)
        is_sentinel = profile.is_two_class_score and isinstance(label, int) and label < 0
        if not (label in classes or is_sentinel or may_omit_scores):
            raise InputError(
                f"abstain_labels: {name!r} is not one of the {class_count} classes that the model "
                "scores. Give a class index or a name from classes; to abstain on a low score, use "
                "min_confidence."
            )


def _check_threshold(parser: OutputParser, profile: OutputProfile) -> None:
    threshold = parser.goal.threshold
    if profile.count_classes(parser.kind) != 2:
        raise InputError(
            f"threshold={threshold:g} applies to a binary score, but the model returns "
            f"{max(profile.score_counts, default='named')} scores. Select one output with tag; to "
            "abstain on a low top score, use min_confidence."
        )
    is_raw_score = parser.kind == "logits" and profile.is_two_class_score
    if not (parser.goal.is_probability_threshold or is_raw_score):
        raise InputError(
            f"threshold={threshold:g} is compared with the probability of class 1, so it must lie "
            "between 0 and 1. If the model's one score is no probability, set output='logits'."
        )


def describe_goal_notices(parser: OutputParser) -> Iterator[str]:
    goal = parser.goal
    if goal.is_probability_threshold and parser.kind == "logits":
        yield (
            f"threshold={goal.threshold:g} was read as a probability, so class 1 is predicted from "
            f"a logit of {compute_logit_threshold(goal):.4g}."
        )
