"""Every reply as it arrives, so that a resumed run repeats no query."""

import json
import sqlite3
from collections import defaultdict
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

import numpy as np

from pinprick.labels import Reply

type JournalKey = tuple[str, int]
"""The purpose of the queries, and the index of the image that they are about."""
type JournalEntry = tuple[JournalKey, bytes, Reply]
type SavedReplies = dict[bytes, list[Reply]]
"""The replies to each digest, oldest first."""

_SCHEMA = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA auto_vacuum = INCREMENTAL;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS answers (purpose TEXT, image INTEGER, digest BLOB, reply);
CREATE INDEX IF NOT EXISTS by_image ON answers (purpose, image);
CREATE TABLE IF NOT EXISTS recent (purpose TEXT, image INTEGER, digest BLOB, reply);
CREATE TABLE IF NOT EXISTS model (fingerprint TEXT);
CREATE TABLE IF NOT EXISTS merged_segments (name TEXT PRIMARY KEY);
"""
_MAX_UNINDEXED_ROWS = 16_384


class Journal:
    """Inserting a batch would write one index page per image, so replies are appended to an
    unindexed table and moved to the indexed one periodically."""

    def __init__(self, path: Path) -> None:
        self._db = sqlite3.connect(path)
        self._recent_keys: set[JournalKey] = set()
        self._unindexed_count = 0
        self._discarded_keys: set[JournalKey] = set()
        try:
            self._db.executescript(_SCHEMA)
            self._index_recent_rows()
        except sqlite3.Error:
            self._db.close()  # Releases the exclusive lock.
            raise

    def bind_model(self, fingerprint: str) -> bool:
        """Delete any other model's replies. Returns whether `fingerprint` was the saved one."""
        if self._db.execute("SELECT fingerprint FROM model").fetchone() == (fingerprint,):
            return True
        self.delete_all()
        with self._db:
            self._db.execute("DELETE FROM model")
            self._db.execute("INSERT INTO model VALUES (?)", (fingerprint,))
        return False

    def append_entries(self, entries: Iterable[JournalEntry]) -> None:
        rows = [(*key, digest, _encode_reply(reply)) for key, digest, reply in entries]
        with self._db:
            self._db.executemany("INSERT INTO recent VALUES (?, ?, ?, ?)", rows)
        self._recent_keys.update([row[:2] for row in rows])
        self._unindexed_count += len(rows)
        if self._unindexed_count > _MAX_UNINDEXED_ROWS:
            self._index_recent_rows()

    def read_replies(self, key: JournalKey) -> SavedReplies:
        if key in self._recent_keys or key in self._discarded_keys:
            self._index_recent_rows()
        replies: SavedReplies = defaultdict(list)
        query = "SELECT digest, reply FROM answers WHERE (purpose, image) = (?, ?) ORDER BY rowid"
        for digest, reply in self._db.execute(query, key):
            replies[digest].append(_decode_reply(reply))
        return replies

    def discard_replies(self, key: JournalKey) -> None:
        """The rows are deleted when rows are next indexed, or when `key` is read."""
        self._discarded_keys.add(key)

    def merge_segment(self, path: Path) -> None:
        """Move a worker's journal into this one. A repeated call after a kill adds no row."""
        with closing(Journal(path)) as segment, self._db:
            self._index_recent_rows()
            mark = "INSERT OR IGNORE INTO merged_segments VALUES (?)"
            if self._db.execute(mark, (path.name,)).rowcount:
                rows = segment._db.execute("SELECT * FROM answers ORDER BY rowid")
                self._db.executemany("INSERT INTO answers VALUES (?, ?, ?, ?)", rows)
        path.unlink()

    def delete_all(self) -> None:
        self._db.executescript("BEGIN; DELETE FROM recent; DELETE FROM answers; COMMIT")

    def close(self) -> None:
        try:
            self._index_recent_rows()
            self._db.executescript("PRAGMA incremental_vacuum")
        finally:
            self._db.close()

    def _index_recent_rows(self) -> None:
        with self._db:
            self._db.execute("INSERT INTO answers SELECT * FROM recent ORDER BY rowid")
            self._db.execute("DELETE FROM recent")
            self._db.executemany(
                "DELETE FROM answers WHERE (purpose, image) = (?, ?)", self._discarded_keys
            )
        self._recent_keys, self._discarded_keys, self._unindexed_count = set(), set(), 0


def _encode_reply(reply: Reply) -> int | str | bytes:
    if isinstance(reply, np.ndarray):
        return reply.dtype.char.encode() + reply.tobytes()
    return reply if isinstance(reply, int) else json.dumps(reply)


def _decode_reply(value: int | str | bytes) -> Reply:
    if isinstance(value, bytes):
        return np.frombuffer(value[1:], dtype=chr(value[0]))
    return value if isinstance(value, int) else json.loads(value)
