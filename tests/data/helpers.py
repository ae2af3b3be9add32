"""Small test inputs, and a wrapper of `open_data` with default arguments."""

import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from pinprick.data import DataOptions, open_data
from pinprick.pixels import InputSize

UNSPECIFIED_SIZE = InputSize()


def open_dataset(
    images, labels=None, targets=None, *, model=UNSPECIFIED_SIZE, classes=None, **options
):
    pixels = options.pop("pixels", "uint8")
    options = DataOptions(**options)
    return open_data(
        images, labels, targets, size=model, classes=classes, pixels=pixels, options=options
    )


def load_all_images(data):
    return np.stack([data.load_image(row) for row in range(len(data.ids))])


def create_noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


def save_image(path, image=None, **save_options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image or Image.new("RGB", (8, 6), (10, 20, 30))).save(path, **save_options)
    return path


def create_image_directory(root, *names):
    for name in names:
        save_image(root / name)
    return root


def save_rotated_jpeg(path):
    """Width 32, height 16, left half white; the EXIF orientation rotates it 90° clockwise."""
    stored = np.zeros((16, 32, 3), np.uint8)
    stored[:, :16] = 255
    exif = Image.Exif()
    exif[0x0112] = 6
    return save_image(path, Image.fromarray(stored), exif=exif)


NCHW = create_noise(5, 3, 8, 6)
NCHW[0, 0, 0, :2] = 0, 255
NHWC = NCHW.transpose(0, 2, 3, 1)
LABELS = [2, 0, 1, 1, 0]


IMAGES = create_noise(6, 5, 7, 3)


def write_shard(path, labels, names=None, images=IMAGES):
    def encode_png(image):
        Image.fromarray(image).save(file := io.BytesIO(), "PNG")
        return file.getvalue()

    cells = [{"bytes": encode_png(image), "path": None} for image in images[: len(labels)]]
    table = pa.table({"img": cells, "label": labels})
    if names:
        features = {"img": {"_type": "Image"}, "label": {"names": names, "_type": "ClassLabel"}}
        info = json.dumps({"info": {"features": features}})
        table = table.replace_schema_metadata({"huggingface": info})
    pq.write_table(table, path, row_group_size=2)
    return path
