from dataclasses import replace

from pinprick.cli.progress import LOG_INTERVAL_SECONDS, display_progress, format_progress
from pinprick.engine.progress import Progress

RESUMED = Progress("attack", 40, 100, fooled=30, queries=5000, worst_case=65_000, seconds=2.0)


def test_rate_and_remaining_time_exclude_resumed_work():
    current = replace(RESUMED, done=60, fooled=45, queries=6000, seconds=12.0)
    assert format_progress(current, RESUMED) == (
        "Attack: 60/100 images, 45 fooled, 100 queries/s, about 20.0 s left"
    )


def test_remaining_time_is_bounded_by_worst_case_queries():
    current = replace(RESUMED, done=41, queries=55_000, seconds=12.0)
    assert format_progress(current, RESUMED).endswith("about 2.0 s left")


def test_non_terminal_gets_periodic_log_lines(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "0")
    with display_progress() as update_progress:
        for second in range(2 * LOG_INTERVAL_SECONDS + 1):
            update_progress(replace(RESUMED, seconds=second))
    out, err = capsys.readouterr()
    assert out == ""
    assert err.splitlines() == [
        "Worst case: 65,000 queries in all.",
        "Resuming: 40 of 100 attacks already saved.",
        *["Attack: 40/100 images, 30 fooled"] * 2,
    ]
