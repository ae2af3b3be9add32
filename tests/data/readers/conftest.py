import numpy as np
import pytest


@pytest.fixture
def write_npz(tmp_path):
    def write_file(**arrays):
        np.savez_compressed(tmp_path / "data.npz", **arrays)
        return tmp_path / "data.npz"

    return write_file
