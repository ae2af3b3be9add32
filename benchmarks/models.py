"""The benchmark models, each with its dataset in the data directory."""

from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np
from filelock import FileLock

from benchmarks.suite import BenchmarkConfig
from pinprick.data import DataOptions, open_data
from pinprick.models import open_model
from pinprick.pixels import InputSize, Pixels, to_float

if TYPE_CHECKING:
    from pinprick.models.onnx.model import OnnxModel

_CALIBRATION_IMAGE_COUNT = 64


@dataclass(frozen=True)
class BenchmarkModel:
    key: str
    title: str
    source: str
    """A path relative to the data directory, or a model spec such as `timm:NAME`."""
    data_template: str = "imagenet/{split}.csv"
    int8: bool = False

    def get_data_path(self, config: BenchmarkConfig, split: str = "test") -> Path:
        return config.data_directory / self.data_template.format(split=split)

    def resolve_model(self, config: BenchmarkConfig) -> Any:
        """Return the `model` argument of `pinprick.evaluate`. Override it to wrap the model."""
        if self.int8:
            return str(self._get_quantized_path(config))
        return self.source if ":" in self.source else str(config.data_directory / self.source)

    def to_int8(self) -> Self:
        return replace(self, key=f"{self.key}-int8", title=f"{self.title} int8", int8=True)

    def get_onnx_path(self, config: BenchmarkConfig) -> Path:
        """For a hub model, this is its cached ONNX export."""
        with closing(open_model(self.resolve_model(config))) as model:
            return cast("Path", cast("OnnxModel", model).graph)

    def _get_quantized_path(self, config: BenchmarkConfig) -> Path:
        """Quantize on first use and cache the file, so that all attacks query the same weights."""
        from pinprick.models.onnx.quantization import quantize_graph

        path = config.work_directory / "models" / self.key / "model.onnx"
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                images = self.load_images(config, _CALIBRATION_IMAGE_COUNT, "tune")
                batches = (to_float(image[None]) for image in images)
                float_path = replace(self, int8=False).get_onnx_path(config)
                temporary_path = path.with_name("partial.onnx")
                quantize_graph(float_path, batches, temporary_path, reduce_range=False)
                _convert_weights_to_unsigned(temporary_path)
                temporary_path.replace(path)
        return path

    def load_images(self, config: BenchmarkConfig, image_count: int, split: str = "test") -> Pixels:
        """Return the first images of `split` as uint8 (image_count, C, H, W)."""
        dataset = open_data(
            self.get_data_path(config, split),
            None,
            None,
            size=InputSize(),
            classes=None,
            pixels="uint8",
            options=DataOptions.model_validate({}),
        )
        return np.stack([dataset.load_image(i % len(dataset.ids)) for i in range(image_count)])


def _convert_weights_to_unsigned(path: Path) -> None:
    """Add 128 to weights and zero points. The function is the same, but no CPU saturates on it."""
    import onnx

    model = onnx.load(path)
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.INT8:
            values = onnx.numpy_helper.to_array(tensor).view(np.uint8) ^ 128
            tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
    onnx.save(model, path)


_CIFAR10 = "cifar10-{split}.npz"
MNIST = BenchmarkModel("mnist", "MNIST", "models/mnist-cnn.onnx", "mnist-{split}.npz")
RESNET20 = BenchmarkModel("resnet20", "ResNet-20", "models/cifar10-resnet20.onnx", _CIFAR10)
CIFAR10_CNN = BenchmarkModel("cifar10-cnn", "CIFAR-10 CNN", "models/cifar10-cnn.onnx", _CIFAR10)
ROBUST = BenchmarkModel("robust", "Robust CIFAR-10", "models/cifar10-robust.onnx", _CIFAR10)
ROBUST8 = BenchmarkModel("robust8", "Robust-8 CIFAR-10", "models/cifar10-robust8.onnx", _CIFAR10)
RESNET18 = BenchmarkModel("resnet18", "ResNet-18", "timm:resnet18.tv_in1k")
RESNET50 = BenchmarkModel("resnet50", "ResNet-50", "timm:resnet50.tv_in1k")
INCEPTION = BenchmarkModel("inception", "Inception-v3", "timm:inception_v3.tv_in1k")
VGG16 = BenchmarkModel("vgg16", "VGG16-bn", "timm:vgg16_bn.tv_in1k")
DEIT = BenchmarkModel("deit", "DeiT-Tiny", "timm:deit_tiny_patch16_224.fb_in1k")
CONVNEXT = BenchmarkModel("convnext", "ConvNeXt-Atto", "timm:convnext_atto.d2_in1k")
MOBILENET = BenchmarkModel("mobilenet", "MobileNetV2", "timm:mobilenetv2_100.ra_in1k")
EFFICIENTNET = BenchmarkModel("efficientnet", "EfficientNet-B0", "timm:efficientnet_b0.ra_in1k")
RESNET18_INT8 = RESNET18.to_int8()
RESNET50_INT8 = RESNET50.to_int8()
