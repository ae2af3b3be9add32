import io
import tracemalloc
import zipfile

import numpy as np
import pytest

from pinprick.errors import InputError
from tests.data.helpers import LABELS, NHWC, open_dataset


@pytest.mark.parametrize(
    "keys",
    [("x", "y"), ("images", "labels"), ("arr_0", "arr_1"), ("X_test", "y_test"), ("a", "targets")],
)
def test_conventional_npz_keys_are_detected(keys, write_npz):
    data = open_dataset(
        write_npz(**dict(zip(keys, (NHWC, np.array(LABELS)[:, None]), strict=True)))
    )
    assert data.labels == LABELS and data.layout.on_disk


def test_ambiguous_npz_keys_require_key_options(write_npz):
    path = write_npz(x_train=NHWC[:2], y_train=[0, 0], x_test=NHWC, y_test=LABELS)
    with pytest.raises(InputError, match=r"'x_train', 'y_train', 'x_test', 'y_test'.*--image-key"):
        open_dataset(path)
    with pytest.raises(InputError, match="--label-key"):
        open_dataset(path, image_key="x_test")
    assert open_dataset(path, image_key="x_test", label_key="y_test").labels == LABELS


def test_targets_are_read_only_with_targets_file(write_npz):
    path = write_npz(images=NHWC, labels=LABELS, targets=[0, 1, 2, 2, 1])
    assert open_dataset(path).targets is None
    assert open_dataset(path, None, "file").targets == [0, 1, 2, 2, 1]
    with pytest.raises(InputError, match="no targets"):
        open_dataset(write_npz(images=NHWC, labels=LABELS), None, "file")


def test_object_arrays_are_never_unpickled(write_npz, tmp_path):
    class PicklePayload:
        def __reduce__(self):
            return (tmp_path / "executed").mkdir, ()

    objects = np.array([PicklePayload()] * 5, object)
    np.save(tmp_path / "objects.npy", objects)
    for arguments in (
        lambda: (write_npz(images=NHWC, labels=objects),),
        lambda: (write_npz(images=objects),),
        lambda: (tmp_path / "objects.npy",),
        lambda: (NHWC, tmp_path / "objects.npy"),
    ):
        with pytest.raises(InputError, match="pickled"):
            open_dataset(*arguments())
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": NHWC, "y": [1, 2]}, "5 images and 2 labels"),
        ({"x": np.where(NHWC == 255, np.nan, 0.5)}, "data.npz.*NaN"),
        ({}, "no arrays"),
    ],
)
def test_invalid_npz_content_is_rejected(arrays, message, write_npz):
    with pytest.raises(InputError, match=message):
        open_dataset(write_npz(**arrays))


def test_truncated_numpy_file_is_named_in_error(write_npz, tmp_path):
    np.save(tmp_path / "data.npy", NHWC)
    for path in (write_npz(x=NHWC), tmp_path / "data.npy"):
        for length in (300, 0):
            path.write_bytes(path.read_bytes()[:length])
            with pytest.raises(InputError, match=path.name):
                open_dataset(path)


def test_npz_compression_ratio_is_checked_from_header(tmp_path):
    header = io.BytesIO()
    shape = {"descr": "|u1", "fortran_order": False, "shape": (20_000, 224, 224, 3)}
    np.lib.format.write_array_header_1_0(header, shape)
    with zipfile.ZipFile(tmp_path / "big.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("images.npy", header.getvalue() + bytes(100_000))
        archive.getinfo("images.npy").file_size = 20_000 * 224 * 224 * 3 + 128
    with pytest.raises(InputError, match="100 times"):
        open_dataset(tmp_path / "big.npz")


def test_peak_memory_is_below_quarter_of_data_size(tmp_path):
    images = np.zeros((400, 3, 100, 100), np.float32)
    np.savez(tmp_path / "data.npz", images=images)
    for source in (images, tmp_path / "data.npz"):
        tracemalloc.start()
        data = open_dataset(source)
        for row in range(400):
            data.load_image(row)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < images.nbytes / 4
