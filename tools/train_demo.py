"""Train the demo's CNN on Fashion-MNIST, and write it and its images to src/pinprick/demo/.

    apt-get install dataset-fashion-mnist
    python tools/train_demo.py [DIRECTORY]

DIRECTORY holds the dataset's four gzipped IDX files. Needs the `torch` extra.
"""

import argparse
import gzip
import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from torch import nn

DEMO_DIRECTORY = Path(__file__).parents[1] / "src" / "pinprick" / "demo"
CLASSES = [
    "T-shirt",
    "trouser",
    "pullover",
    "dress",
    "coat",
    "sandal",
    "shirt",
    "sneaker",
    "bag",
    "ankle boot",
]
BUNDLED_IMAGE_COUNT = 200
EPOCH_COUNT = 4
BATCH_SIZE = 128


def read_split(directory: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    """Return uint8 images (N, 1, 28, 28) and their labels."""

    def read_idx_file(name: str, header_bytes: int) -> np.ndarray:
        content = gzip.decompress((directory / f"{split}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header_bytes)

    images = read_idx_file("images-idx3", header_bytes=16).reshape(-1, 1, 28, 28)
    return images, read_idx_file("labels-idx1", header_bytes=8).astype(np.int64)


def build_network() -> nn.Module:
    def build_conv_block(in_channels: int, out_channels: int) -> list[nn.Module]:
        convolution = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)
        return [convolution, nn.BatchNorm2d(out_channels), nn.ReLU(), nn.MaxPool2d(2)]

    head = [nn.Flatten(), nn.Linear(32 * 7 * 7, 64), nn.ReLU(), nn.Linear(64, len(CLASSES))]
    return nn.Sequential(*build_conv_block(1, 16), *build_conv_block(16, 32), *head)


def train_network(images: np.ndarray, labels: np.ndarray) -> nn.Module:
    inputs, targets = torch.tensor(images) / 255, torch.tensor(labels)
    network = build_network().to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05)
    step_count = EPOCH_COUNT * -(-len(images) // BATCH_SIZE)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=3e-3, total_steps=step_count)
    for _ in range(EPOCH_COUNT):
        for indices in torch.randperm(len(images)).split(BATCH_SIZE):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(inputs[indices]), targets[indices]).backward()
            optimizer.step()
            scheduler.step()
    return network.to(memory_format=torch.contiguous_format).eval()


def export_onnx(network: nn.Module, path: Path) -> None:
    model = torch.onnx.export(
        network,
        (torch.zeros(2, 1, 28, 28),),
        input_names=["images"],
        output_names=["logits"],
        dynamic_shapes=[{0: "batch"}],
        opset_version=18,
        dynamo=True,
        verbose=False,
    ).model_proto
    # The exporter stores stack traces, which contain local file paths.
    for part in (model.graph, *model.graph.node):
        part.ClearField("metadata_props")
    onnx.helper.set_model_props(model, {"classes": json.dumps(CLASSES)})
    onnx.save(model, path)


def compute_accuracy(path: Path, images: np.ndarray, labels: np.ndarray) -> float:
    session = onnxruntime.InferenceSession(path)
    (logits,) = session.run(None, {"images": images.astype(np.float32) / 255})
    return float(np.mean(logits.argmax(axis=1) == labels))


def main() -> None:
    parser = argparse.ArgumentParser(description="Train and bundle the demo's model.")
    parser.add_argument(
        "directory", nargs="?", type=Path, default="/usr/share/datasets/fashion-mnist"
    )
    directory = parser.parse_args().directory

    torch.set_num_threads(1)
    torch.manual_seed(0)
    export_onnx(train_network(*read_split(directory, "train")), DEMO_DIRECTORY / "model.onnx")

    images, labels = read_split(directory, "t10k")
    np.savez_compressed(
        DEMO_DIRECTORY / "images.npz",
        images=images[:BUNDLED_IMAGE_COUNT, 0],
        labels=labels[:BUNDLED_IMAGE_COUNT],
    )
    accuracy = compute_accuracy(DEMO_DIRECTORY / "model.onnx", images, labels)
    print(f"Accuracy on all {len(images):,} test images: {accuracy:.2%}")


if __name__ == "__main__":
    main()
