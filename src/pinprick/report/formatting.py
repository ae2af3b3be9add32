"""Formatting of numbers and user-supplied text, shared by all output formats."""

import math
import re

from pinprick.stats.intervals import Interval, Rate
from pinprick.threat import NORMS, Threat

# Control characters are interpreted by terminals, bidirectional overrides reorder the text after
# them, and the lone surrogates of an undecodable file name cannot be encoded.
_UNPRINTABLE_PATTERN = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
MISSING_VALUE = "n/a"


def escape_control_characters(text: object) -> str:
    """`text` as one line, with each unprintable character replaced by its backslash escape."""
    return _UNPRINTABLE_PATTERN.sub(lambda match: ascii(match[0])[1:-1], str(text))


def format_count(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def format_queries(query_count: int) -> str:
    return format_count(query_count, "query", "queries")


def format_percent(fraction: float) -> str:
    """Returns 0.0% or 100.0% only if `fraction` is exactly 0 or 1."""
    if math.isnan(fraction):
        return MISSING_VALUE
    if 0 < fraction < 0.0005:
        return "<0.1%"
    if 0.9995 <= fraction < 1:
        return ">99.9%"
    return f"{fraction:.1%}"


def format_percent_range(interval: Interval) -> str:
    return " to ".join(map(format_percent, interval))


def format_rate(rate: Rate) -> str:
    """`rate.value`, or `rate.bounds` if some images are unfinished."""
    return format_percent(rate.value) if rate.is_final else format_percent_range(rate.bounds)


def format_fraction(rate: Rate) -> str:
    return f"{rate.count:,} of {rate.of:,}"


def format_mean(value: float) -> str:
    return MISSING_VALUE if math.isnan(value) else f"{value:,.1f}"


def format_distance(value: float, threat: Threat) -> str:
    """As n/255 for L-infinity with 8-bit pixels, where that is exact; otherwise as a decimal."""
    if not math.isfinite(value):
        return MISSING_VALUE if math.isnan(value) else "not found"
    if threat.is_sparse:
        return f"{value:,g} {'pixel' if value == 1 else 'pixels'}"
    if threat.norm == "linf" and threat.pixels == "uint8" and value > 0:
        return f"{value * 255:.4g}/255"
    return f"{value:.4g}" if value < 1000 else f"{value:,.0f}"


def format_ball(threat: Threat) -> str:
    """The norm and radius of the allowed perturbations, such as "L-infinity 8/255"."""
    norm_title = NORMS[threat.norm].title
    if threat.eps is None:
        return "any patch side" if threat.norm == "patch" else f"any {norm_title} distance"
    return f"{norm_title} {format_distance(threat.limit, threat)}"


def format_seconds(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
