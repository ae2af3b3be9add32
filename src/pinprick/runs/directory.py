"""Reading a run's output directory."""

import json
from os import PathLike
from pathlib import Path

from pinprick.errors import InputError
from pinprick.runs.image_store import DirectoryImageStore
from pinprick.runs.run import Run
from pinprick.runs.schema import FORMAT_VERSION, RECORD, Header, Record, recount_queries
from pinprick.runs.sent_counts import read_counts

HEADER_FILE = "run.json"
RECORDS_FILE = "records.jsonl"
SENT_FILE = "sent.txt"
JOURNAL_FILE = "journal.sqlite"
REPORT_FILE = "report.html"


def read_run(path: str | PathLike[str]) -> Run:
    """Open a run, finished or not."""
    directory = Path(path).expanduser()
    if not (directory / HEADER_FILE).is_file():
        if (directory / JOURNAL_FILE).is_file():
            raise InputError(
                f"{directory} holds no results yet: its run did not get past the clean pass. "
                "Run its command again."
            )
        raise InputError(
            f"{directory} holds no run: it has no {HEADER_FILE}. Name a run's --out directory."
        )
    header = _read_header(directory / HEADER_FILE)
    records_by_index = _read_records(directory / RECORDS_FILE)
    if missing := [index for index in header.indices if index not in records_by_index]:
        raise InputError(
            f"{directory / RECORDS_FILE} is damaged: it has no record of image {missing[0]}."
        )
    records = [records_by_index[index] for index in header.indices]
    # After a kill, the header's own counts are stale.
    header = recount_queries(header, records, max(read_sent_count(directory), header.queries.total))
    return Run(header, records, DirectoryImageStore(directory.resolve(), header.shape), directory)


def read_sent_count(directory: Path) -> int:
    return sum(read_counts(directory / SENT_FILE))


def _read_header(path: Path) -> Header:
    try:
        fields = json.loads(path.read_bytes())
        if (version := fields["format_version"]) == FORMAT_VERSION:
            return Header.model_validate(fields)
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged, or is not the header of a pinprick run.") from None
    raise InputError(
        f"{path} has format version {version}, and this pinprick reads version {FORMAT_VERSION}. "
        "Upgrade pinprick."
    )


def _read_records(path: Path) -> dict[int, Record]:
    """A later line for the same image replaces an earlier one."""
    if not path.is_file():
        raise InputError(f"{path} is missing, so the run cannot be read.")
    records = {}
    with path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                record = RECORD.validate_python(json.loads(line))
            except ValueError:
                if not line.endswith(b"\n"):
                    break  # Cut short by a kill or a full disk; the journal has its replies.
                raise InputError(f"{path} is damaged at line {number}.") from None
            records[record.index] = record
    return records
