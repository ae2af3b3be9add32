"""The summary of a run as strict JSON: unknown and infinite values are null."""

from dataclasses import fields
from typing import Any

from pinprick.report.warnings import collect_model_warnings, format_gate_result
from pinprick.runs.run import Run
from pinprick.runs.serialization import to_json_value
from pinprick.stats.intervals import Rate
from pinprick.stats.summary import AttackMetrics, Gate, summarize_run

_COPIED_HEADER_FIELDS = {
    *("budget", "seed", "randomised", "search_on", "surrogates", "notices", "model_options"),
    *("seconds", "model_seconds", "surrogate_seconds"),
}


def build_json_summary(run: Run, fail_under: float | None = None) -> dict[str, Any]:
    header, summary = run.header, summarize_run(run)
    rates = {
        "clean_accuracy": summary.clean_accuracy,
        "abstention_rate": summary.overall.outcomes.compute_abstention_rate(),
        "robust_accuracy": summary.robust_accuracy,
        "success_rate": summary.overall.success,
    }
    return to_json_value(
        {
            "complete": summary.complete,
            "images": summary.image_count,
            **{name: rate and rate.value for name, rate in rates.items()},
            **_serialize_attack_metrics(summary.overall),
            "mean_total_queries": summary.overall.mean_total_queries,
            "total_queries": header.queries.total,
            "measure": summary.robust_metric_name,
            "robust_accuracy_attack": summary.overall.outcomes.search_kind,
            "rates": {name: rate and serialize_rate(rate) for name, rate in rates.items()},
            "statuses": dict(summary.status_counts),
            "query_counts": header.queries.model_dump(),
            "attacks": {
                attack.name: {
                    **_serialize_attack_metrics(metrics),
                    "success": serialize_rate(metrics.success),
                    "options": attack.options,
                }
                for attack, metrics in zip(header.attacks, summary.attacks.values(), strict=True)
            },
            "gate": None if fail_under is None else _serialize_gate(Gate(summary, fail_under)),
            "sample_seed": header.get_sample_seed(),
            "model": header.model.name,
            "data": header.data.name,
            "shape": header.shape,
            **{
                f.name: getattr(header.threat, f.name)
                for f in fields(header.threat)
                if f.name != "goal"
            },
            **header.threat.goal.list_options(),
            "criterion_fingerprint": header.threat.goal.function_fingerprint,
            "mask": header.mask and header.mask.model_dump(),
            "eps_allowed": header.threat.limit,
            "images_with_donor": summary.donor_start_count,
            "images_with_misleading_scores": summary.misleading_score_count,
            "images_inherited": summary.inherited_count,
            "gradient_masking": dict(summary.masking_counts),
            "known_examples": [source.name for source in header.known_examples],
            "warnings": list(collect_model_warnings(header, summary)),
            **header.model_dump(include=_COPIED_HEADER_FIELDS),
            "out": run.directory and str(run.directory),
        }
    )


def _serialize_gate(gate: Gate) -> dict[str, Any]:
    return {
        "fail_under": gate.threshold,
        "passed": gate.passed,
        "outcome": gate.outcome,
        "images_needed": gate.required_image_count,
        "message": format_gate_result(gate),
    }


def serialize_rate(rate: Rate) -> dict[str, Any]:
    return {"count": rate.count, "of": rate.of, "bounds": rate.bounds, "interval": rate.interval}


def _serialize_attack_metrics(metrics: AttackMetrics) -> dict[str, Any]:
    median = metrics.median_distance
    return {
        "success_rate": metrics.success.value,
        "mean_queries": metrics.mean_queries,
        "median_queries": metrics.median_queries,
        "mean_cost": metrics.mean_cost,
        "median_distance": median and median.value,
        "median_distance_interval": median and median.interval,
    }
