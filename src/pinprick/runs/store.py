"""Storage for a run in progress: a directory that survives a kill, or memory."""

import os
import sqlite3
import tempfile
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from pinprick.errors import InputError
from pinprick.pixels import Pixels
from pinprick.runs.directory import (
    HEADER_FILE,
    JOURNAL_FILE,
    RECORDS_FILE,
    SENT_FILE,
    read_run,
    read_sent_count,
)
from pinprick.runs.image_store import DirectoryImageStore, EncodedImage, TemporaryImageStore
from pinprick.runs.journal import Journal, JournalEntry, JournalKey, SavedReplies
from pinprick.runs.run import ImageStore, Run
from pinprick.runs.schema import RECORD, Record
from pinprick.runs.sent_counts import SentCountFile
from pinprick.runs.serialization import encode_json, write_atomically
from pinprick.threat import Mask

STORAGE_ERRORS = (OSError, sqlite3.OperationalError)

_LOCK_FILE = ".lock"
_SEGMENT_NAME = "journal-{}.sqlite"


class Store:
    """Keeps a run for this process alone. Examples spill to a temporary file."""

    directory: Path | None = None
    previous_run: Run | None = None
    """The run that this one resumes."""
    previous_sent_count = 0
    images: ImageStore
    deferred_originals: list[int] | None = None
    """If it is a list, `save_original` only appends the index, so that workers encode the file."""

    def __init__(self, load_image: Callable[[int], Pixels]) -> None:
        self.images = self._temporary_images = TemporaryImageStore(load_image)
        self._buffered_entries: list[JournalEntry] | None = None
        self._buffered_replies: dict[JournalKey, SavedReplies] = {}

    def save_sent_count(self, total: int) -> None:
        """Called before each batch is sent, from any thread but never two at once."""

    @contextmanager
    def delegate_sent_count(self, get_total: Callable[[], int]) -> Iterator[SentCountFile]:
        """Within this block each local worker writes its own count, to a line of the file."""
        with (
            tempfile.NamedTemporaryFile(prefix="pinprick-") as temporary,
            closing(SentCountFile(Path(temporary.name))) as file,
        ):
            yield file

    def start_buffering(self) -> None:
        """Keep replies in memory if there is no journal, so that workers can take over a search."""
        self._buffered_entries = []

    def stop_buffering(self, keep_replies: bool) -> None:
        entries, self._buffered_entries = self._buffered_entries, None
        for key, digest, reply in entries if entries and keep_replies else ():
            self._buffered_replies.setdefault(key, defaultdict(list))[digest].append(reply)

    def append_journal(self, entries: list[JournalEntry]) -> None:
        if self._buffered_entries is not None:
            self._buffered_entries += entries

    def read_journal(self, key: JournalKey) -> SavedReplies:
        return self._buffered_replies.get(key, {})

    def create_segment_path(self) -> Path | None:
        """The path of a new journal for one local worker. The next resume merges it."""
        return None

    def merge_segment(self, path: Path) -> None:
        pass

    def discard_journal(self, key: JournalKey) -> None:
        pass

    def clear_journal(self) -> None:
        pass

    def save_original(self, index: int, image: Pixels | EncodedImage) -> None:
        pass

    def save_mask(self, index: int, mask: Mask) -> None:
        pass

    def save_record(self, record: Record, example: Pixels | EncodedImage | None = None) -> None:
        assert not isinstance(example, EncodedImage)
        if example is not None:
            self._temporary_images.add_example(record.index, example)

    def save_run(self, run: Run) -> None:
        pass


class DirectoryStore(Store):
    def __init__(
        self,
        directory: Path,
        previous_run: Run | None,
        shape: tuple[int, int, int],
        fingerprint: str,
        cleanup: ExitStack,
    ) -> None:
        self.directory = self._directory = directory
        self._buffered_entries, self._is_count_delegated = None, False
        self.images = self._files = DirectoryImageStore(directory.resolve(), shape)
        self.previous_run = previous_run
        self._journal = Journal(directory / JOURNAL_FILE)
        cleanup.callback(self._close_journal)
        for path in list(directory.glob(_SEGMENT_NAME.format("*"))):
            self.merge_segment(path)
        # Before the header exists nothing has been attacked, so the user may still fix the model.
        if self.previous_run is not None:
            self.previous_sent_count = self.previous_run.header.queries.total
        elif self._journal.bind_model(fingerprint):
            self.previous_sent_count = read_sent_count(directory)
        self._files.create_directories(keep_originals=self.previous_run is not None)
        (directory / SENT_FILE).touch()
        self._sent_file = cleanup.enter_context(closing(SentCountFile(directory / SENT_FILE)))
        self._sent_file.replace_counts(self.previous_sent_count)

    def save_sent_count(self, total: int) -> None:
        if not self._is_count_delegated:
            self._sent_file.write_count(0, total)

    @contextmanager
    def delegate_sent_count(self, get_total: Callable[[], int]) -> Iterator[SentCountFile]:
        self._is_count_delegated = True
        try:
            yield self._sent_file
        finally:
            self._is_count_delegated = False
            self._sent_file.replace_counts(get_total())

    def create_segment_path(self) -> Path:
        return self._directory.resolve() / _SEGMENT_NAME.format(uuid.uuid4().hex)

    def merge_segment(self, path: Path) -> None:
        self._journal.merge_segment(path)

    def append_journal(self, entries: list[JournalEntry]) -> None:
        self._journal.append_entries(entries)

    def read_journal(self, key: JournalKey) -> SavedReplies:
        return self._journal.read_replies(key)

    def discard_journal(self, key: JournalKey) -> None:
        self._journal.discard_replies(key)

    def clear_journal(self) -> None:
        self._journal.delete_all()

    def save_original(self, index: int, image: Pixels | EncodedImage) -> None:
        if self.deferred_originals is None:
            self._files.write_image("originals", index, image)
        else:
            self.deferred_originals.append(index)

    def save_mask(self, index: int, mask: Mask) -> None:
        self._files.write_mask(index, mask)

    def save_record(self, record: Record, example: Pixels | EncodedImage | None = None) -> None:
        if example is not None:
            kind = "examples" if record.status == "fooled" else "near_misses"
            self._files.write_image(kind, record.index, example)
        self._append_record(_encode_record(record))
        if record.status != "fooled":
            self._files.remove_example(record.index)

    def save_run(self, run: Run) -> None:
        self._files.has_jpeg_examples = run.header.threat.jpeg
        # Records first: a header never names an image that has none.
        with write_atomically(self._directory / RECORDS_FILE) as file:
            file.writelines(map(_encode_record, run.records))
        with write_atomically(self._directory / HEADER_FILE) as file:
            file.write(encode_json(run.header.model_dump(), indent=1))

    def _append_record(self, line: bytes) -> None:
        path = self._directory / RECORDS_FILE
        previous_size = path.stat().st_size
        try:
            with path.open("ab") as file:
                file.write(line)
        except OSError:
            # A partial line would corrupt the next record.
            os.truncate(path, previous_size)
            raise

    def _close_journal(self) -> None:
        with suppress(*STORAGE_ERRORS):  # Only compaction is lost.
            self._journal.close()


@contextmanager
def open_store(
    directory: Path | None,
    load_image: Callable[[int], Pixels],
    shape: tuple[int, int, int],
    model_fingerprint: str,
    check_resumable: Callable[[Run], None],
) -> Iterator[Store]:
    """`check_resumable` may refuse the run that is there, before anything is written."""
    if directory is None:
        yield Store(load_image)
        return
    import filelock

    directory = directory.expanduser()
    with ExitStack() as cleanup:
        try:
            _check_directory(directory)
            _read_checked_run(directory, check_resumable)
            directory.mkdir(parents=True, exist_ok=True)
            cleanup.enter_context(filelock.FileLock(directory / _LOCK_FILE, blocking=False))
            # Read again: another process may have written before the lock was taken.
            previous_run = _read_checked_run(directory, check_resumable)
            store = DirectoryStore(directory, previous_run, shape, model_fingerprint, cleanup)
        except filelock.Timeout:
            raise InputError(
                f"Another process is using {directory}. Wait for it, or choose another --out."
            ) from None
        except (OSError, sqlite3.DatabaseError) as error:
            raise InputError(f"Cannot keep a run in {directory}: {error}") from None
        yield store


def _read_checked_run(directory: Path, check_resumable: Callable[[Run], None]) -> Run | None:
    if not (directory / HEADER_FILE).exists():
        return None
    previous_run = read_run(directory)
    check_resumable(previous_run)
    return previous_run


def _check_directory(directory: Path) -> None:
    names = {path.name for path in directory.iterdir()} if directory.exists() else set()
    if any(not name.startswith(".") for name in names) and not names & {HEADER_FILE, JOURNAL_FILE}:
        raise InputError(f"{directory} holds other files. Give --out a new or empty directory.")


def _encode_record(record: Record) -> bytes:
    return encode_json(RECORD.dump_python(record, exclude_defaults=True)) + b"\n"
