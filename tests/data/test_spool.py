import re
import shutil
import tempfile

import numpy as np
import pytest

from pinprick.errors import InputError
from tests.data.helpers import IMAGES, load_all_images, open_dataset, write_shard
from tests.resource_limits import limit_file_size


@pytest.fixture(params=["npz", "parquet"])
def spooled_input(request, tmp_path):
    np.savez(tmp_path / "data.npz", images=IMAGES)
    write_shard(tmp_path / "data.parquet", [0] * len(IMAGES))
    return tmp_path / f"data.{request.param}"


@pytest.mark.parametrize("max_bytes", [0, 100, 700])
def test_failed_write_names_temporary_directory(spooled_input, max_bytes):
    message = f"^Could not write to the temporary directory {re.escape(tempfile.gettempdir())}"
    with pytest.raises(InputError, match=message + ".*TMPDIR"), limit_file_size(max_bytes):
        load_all_images(open_dataset(spooled_input))


def test_missing_temporary_directory_is_named(spooled_input, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "deleted"))
    with pytest.raises(InputError, match=r"temporary directory .*deleted.*TMPDIR"):
        open_dataset(spooled_input)


def test_free_space_is_checked_before_decompressing_npz(tmp_path, monkeypatch):
    np.savez(tmp_path / "data.npz", images=IMAGES)
    usage = shutil.disk_usage(tmp_path)._replace(free=10)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(InputError, match=r"758 bytes are required, and 10 are free.*TMPDIR"):
        open_dataset(tmp_path / "data.npz")
