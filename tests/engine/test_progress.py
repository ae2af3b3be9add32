"""The snapshots that the `progress` callback receives."""

import pytest

from tests.engine.step_models import (
    make_images,
    predict_step_label,
    run_evaluation,
    search_descending,
)
from tests.synthetic_models import predict_constant_label


def test_max_queries_warning_suggests_limit_and_budget_that_fit(tmp_path):
    def run_with_cap(**settings):
        snapshots = []
        result = run_evaluation(
            predict_constant_label,
            make_images(*range(6)),
            max_queries=70,
            progress=snapshots.append,
            **settings,
        )
        return result, snapshots[0]

    # Each image costs 2 clean queries, `budget` attack queries and 1 verification query.
    stopped, first_snapshot = run_with_cap(out=tmp_path)
    assert first_snapshot.queries == 0
    assert (
        "could take 138" in first_snapshot.warning
        and "--limit 3 or --budget 8" in first_snapshot.warning
    )
    assert "with a larger --max-queries" in stopped.warnings[0]
    for reduced_settings in ({"limit": 3}, {"budget": 8}):
        result, first_snapshot = run_with_cap(**reduced_settings)
        assert result.complete and first_snapshot.warning is None


@pytest.mark.parametrize(
    "settings",
    [{}, {"randomised": True}, {"minimize": True}, {"minimize": True, "randomised": True}],
    ids=str,
)
def test_total_queries_do_not_exceed_initial_worst_case(settings):
    snapshots = []
    result = run_evaluation(
        predict_step_label,
        make_images(109, 108),
        attack=search_descending,
        progress=snapshots.append,
        **settings,
    )
    assert snapshots[0].queries == 0
    assert result.total_queries <= snapshots[0].worst_case
    assert (snapshots[-1].done, snapshots[-1].fooled, snapshots[-1].queries) == (
        2,
        2,
        result.total_queries,
    )
