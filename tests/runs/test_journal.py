"""The journal of model replies."""

import numpy as np

from pinprick.runs.journal import Journal


def test_journal_returns_all_reply_types_in_order(tmp_path):
    replies = [3, "3", {"cat": 0.25}, np.float32([1, np.nan]), np.float64([0.1])]
    journal = Journal(tmp_path / "journal")
    for reply in replies:
        journal.append_entries([(("attack", index), b"same", reply) for index in (0, 1)])
    journal.discard_replies(("attack", 1))
    assert repr(journal.read_replies(("attack", 0))[b"same"]) == repr(replies)
    journal.close()
    reopened = Journal(tmp_path / "journal")
    assert repr(reopened.read_replies(("attack", 0))[b"same"]) == repr(replies)
    assert not reopened.read_replies(("attack", 1))
    reopened.close()
