import json
import shutil
import subprocess
import sys

import numpy as np
import PIL.Image
import pytest
import timm
import torch
import transformers

import pinprick
from pinprick.attacks.surrogates import Surrogate
from pinprick.data import DataOptions, open_data
from pinprick.errors import InputError
from pinprick.models import ModelOptions, open_model, replicate_channels
from pinprick.models.surrogate import open_surrogate
from pinprick.pixels import InputSize
from tests.data.helpers import save_image

TORCH_OPTIONS = ModelOptions(runtime="torch")
MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.4]


@pytest.fixture
def uint8_images():
    return np.random.default_rng(0).integers(0, 256, (2, 3, 32, 32), dtype=np.uint8)


def compute_expected_scores(module, uint8_images):
    normalized = (uint8_images / 255 - np.reshape(MEAN, (3, 1, 1))) / np.reshape(STD, (3, 1, 1))
    with torch.no_grad():
        output = module.eval()(torch.tensor(normalized, dtype=torch.float32))
    return getattr(output, "logits", output).numpy()


def save_timm(directory, seed=0, classes=("cat", "dog", "eel")):
    torch.manual_seed(seed)
    module = timm.create_model(
        "test_resnet", num_classes=len(classes) or 1000, zero_init_last=False
    )
    module.pretrained_cfg |= {"input_size": (3, 32, 32), "mean": MEAN, "std": STD, "crop_pct": 0.8}
    module.pretrained_cfg["interpolation"] = "bicubic"
    model_config = {"label_names": list(classes)} if classes else {}
    timm.models._hub.save_for_hf(
        module, directory, model_config=model_config, safe_serialization=True
    )
    return module


def save_transformers(directory, model_class, processor):
    torch.manual_seed(0)
    config = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[8], depths=[1], id2label={0: "cat", 1: "dog"}
    )
    module = model_class(config)
    module.save_pretrained(directory)
    processor.save_pretrained(directory)
    return module


def test_timm_export_is_cached_and_invalidated_by_new_weights(tmp_path, uint8_images):
    directory = tmp_path / "model"
    module = save_timm(directory)
    model = open_model(directory)
    assert (model.runtime, model.classes) == ("ONNX Runtime", ["cat", "dog", "eel"])
    assert model.input_size == InputSize(3, 32, 32, 0.8, True, "bicubic")
    np.testing.assert_allclose(
        model.predict_batch(uint8_images), compute_expected_scores(module, uint8_images), atol=1e-5
    )
    assert open_model(directory, TORCH_OPTIONS).input_size == model.input_size

    script = (
        "import sys; from pinprick.models import open_model\n"
        "print(open_model(sys.argv[1]).fingerprint, {'torch', 'timm'} & set(sys.modules))"
    )
    stdout = subprocess.check_output([sys.executable, "-c", script, f"timm:{directory}"], text=True)
    assert stdout.split() == [model.fingerprint, "set()"]

    module = save_timm(directory, seed=1)
    retrained = open_model(directory)
    assert retrained.fingerprint != model.fingerprint
    np.testing.assert_allclose(
        retrained.predict_batch(uint8_images),
        compute_expected_scores(module, uint8_images),
        atol=1e-5,
    )


def test_export_with_different_outputs_is_not_used(tmp_path, uint8_images, monkeypatch):
    module = save_timm(tmp_path / "model")
    original_export = torch.onnx.export

    def export_different_module(wrapper, *args, **kwargs):
        wrapper.module = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
        return original_export(wrapper, *args, **kwargs)

    monkeypatch.setattr(torch.onnx, "export", export_different_module)
    model = open_model(tmp_path / "model")
    assert model.runtime == "PyTorch"
    np.testing.assert_allclose(
        model.predict_batch(uint8_images), compute_expected_scores(module, uint8_images), atol=1e-5
    )
    with pytest.raises(InputError, match="differ from PyTorch's"):
        open_model(tmp_path / "model", ModelOptions(runtime="onnx"))


def test_timm_border_crop_mode_pads_with_the_mean(tmp_path):
    save_timm(tmp_path)
    config = json.loads((tmp_path / "config.json").read_bytes())
    config["pretrained_cfg"]["crop_mode"] = "border"
    (tmp_path / "config.json").write_text(json.dumps(config))
    size = open_model(tmp_path, TORCH_OPTIONS).input_size
    wide_image = np.full((1, 3, 10, 80), 0.001, np.float32)
    data = open_data(
        wide_image, None, None, size=size, classes=None, pixels="float", options=DataOptions()
    )
    np.testing.assert_allclose(data.load_image(0)[:, 0, 0], MEAN, atol=0.5 / 255 + 1e-6)
    np.testing.assert_allclose(data.load_image(0)[:, 16, 0], 0.001, rtol=1e-5)


def test_imagenet_names_and_use_as_a_surrogate(tmp_path, uint8_images):
    save_timm(tmp_path, classes=())
    assert open_model(tmp_path, TORCH_OPTIONS).classes[0] == "tench, Tinca tinca"
    surrogate = Surrogate(open_surrogate(tmp_path, ModelOptions(mean=0.5)))
    save_image(tmp_path / "photos/n03126707/a.png")
    result = pinprick.evaluate(tmp_path, tmp_path / "photos", runtime="torch", budget=1)
    assert result.labels.tolist() == [517]
    image = uint8_images[0, :, :20] / np.float32(255)
    assert surrogate.gradient(image, np.sign).shape == image.shape


def load_images(images, model, pixels="uint8", **options):
    data = open_data(
        images,
        None,
        None,
        size=model.input_size,
        classes=None,
        pixels=pixels,
        options=DataOptions(**options),
    )
    return np.stack([data.load_image(row) for row in range(len(data.ids))])


def create_photo(height=60, width=83):
    return np.random.default_rng(0).integers(0, 256, (1, 3, height, width), dtype=np.uint8)


def run_processor(processor, image):
    pillow_image = PIL.Image.fromarray(image.transpose(1, 2, 0))
    return processor(pillow_image, return_tensors="pt")["pixel_values"]


def save_with_processor(directory, processor_name, **settings):
    processor = getattr(transformers, f"{processor_name}ImageProcessor")(**settings)
    module = save_transformers(directory, transformers.ResNetForImageClassification, processor)
    return module.eval(), processor


SQUARE_32 = {"height": 32, "width": 32}


@pytest.mark.parametrize(
    ("processor_name", "settings"),
    [
        ("ConvNext", {"size": {"shortest_edge": 32}, "crop_pct": 0.8}),
        ("ConvNext", {"size": {"shortest_edge": 384}}),
        ("ViT", {"size": SQUARE_32, "image_mean": MEAN, "image_std": STD}),
        ("ViT", {"do_resize": False}),
        ("Bit", {"size": {"shortest_edge": 40}, "crop_size": SQUARE_32}),
        ("Bit", {"do_resize": False, "crop_size": SQUARE_32}),
        *((name, {}) for name in ("Levit", "Perceiver", "TextNet", "MobileViT", "EfficientNet")),
        *((name, {}) for name in ("Siglip", "PoolFormer", "PPLCNet", "Beit")),
        ("Donut", {"size": {"height": 64, "width": 48}}),
    ],
)
def test_module_receives_the_processor_output(tmp_path, processor_name, settings):
    _, processor = save_with_processor(tmp_path, processor_name, **settings)
    model, photo, received = open_model(tmp_path, TORCH_OPTIONS), create_photo(), []
    assert model.classes == ["cat", "dog"] and model.is_self_contained
    with torch.nn.modules.module.register_module_forward_pre_hook(
        lambda _, inputs: received.extend(inputs)
    ):
        model.predict_batch(load_images(photo, model))
    actual = next(tensor for tensor in received if tensor.is_floating_point())
    np.testing.assert_allclose(actual, run_processor(processor, photo[0]), atol=1e-4)


def test_timm_wrapper_matches_its_processor(tmp_path):
    save_timm(tmp_path / "timm")
    config = json.loads((tmp_path / "timm" / "config.json").read_bytes())
    config = transformers.TimmWrapperConfig.from_dict(config)
    module = transformers.TimmWrapperForImageClassification(config).eval()
    module.save_pretrained(tmp_path / "model")
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path / "model")
    model, photo = open_model(tmp_path / "model", TORCH_OPTIONS), create_photo()
    expected = module(run_processor(processor, photo[0])).logits.detach()
    np.testing.assert_allclose(model.predict_batch(load_images(photo, model)), expected, atol=1e-5)


def test_cached_export_imports_transformers_only_to_resize(tmp_path):
    directory, photo = tmp_path / "model", create_photo()
    module, processor = save_with_processor(directory, "MobileViT", size=40, crop_size=32)
    model = open_model(directory)
    assert (model.runtime, model.input_size) == ("ONNX Runtime", InputSize(3, 32, 32))
    expected = module(run_processor(processor, photo[0])).logits.detach()
    np.testing.assert_allclose(model.predict_batch(load_images(photo, model)), expected, atol=1e-5)

    float_photo = photo * np.float32(0.999 / 255)
    resized = load_images(float_photo, model, "float")
    assert resized.dtype == np.float32
    expected = processor(float_photo[0], do_rescale=False, return_tensors="np")["pixel_values"]
    np.testing.assert_allclose(resized, expected[:, ::-1].clip(0, 1), atol=1e-5)
    np.testing.assert_array_equal(load_images(create_photo(32, 32), model), create_photo(32, 32))
    gray = load_images(photo[:, :1], replicate_channels(model, 3))
    np.testing.assert_array_equal(gray, load_images(photo, model)[:, :1])

    script = (
        "import sys, numpy, pinprick\n"
        "pinprick.evaluate(sys.argv[1], numpy.zeros((1, 3, 32, 32), 'uint8'), budget=2)\n"
        "print({'torch', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, directory]).strip() == b"set()"


def test_image_dependent_input_size_runs_on_pytorch_and_requires_one_size(tmp_path):
    save_with_processor(tmp_path / "model", "TextNet", size={"shortest_edge": 64})
    model = open_model(tmp_path / "model")
    assert model.runtime == "PyTorch"
    (tmp_path / "images").mkdir()
    for index, size in enumerate([(40, 20), (80, 40), (20, 40)]):
        PIL.Image.new("RGB", size).save(tmp_path / "images" / f"{index}.png")
        if index == 1:
            assert load_images(tmp_path / "images", model).shape == (2, 3, 64, 128)
    with pytest.raises(InputError, match=r"mixed sizes.*--size"):
        load_images(tmp_path / "images", model)
    assert load_images(tmp_path / "images", model, size=64).shape == (3, 3, 64, 64)


@pytest.mark.parametrize(
    ("processor_name", "settings"),
    [
        ("Siglip2", {}),
        # Zero padding after normalization is the pixel value -0.5 here.
        ("ViT", {"size": SQUARE_32, "image_mean": [-0.5] * 3, "do_pad": True, "pad_size": 40}),
    ],
)
def test_processor_that_cannot_be_matched_is_rejected(tmp_path, processor_name, settings):
    save_with_processor(tmp_path, processor_name, **settings)
    with pytest.raises(InputError, match=r"^The image processor of .* Wrap processor and model"):
        open_model(tmp_path, TORCH_OPTIONS)


def test_processor_config_is_downloaded_and_fingerprinted(tmp_path, uint8_images, monkeypatch):
    def download_snapshot(repository, allow_patterns, **_):
        for pattern in allow_patterns:
            for path in (tmp_path / "hub").glob(pattern):
                shutil.copy(path, tmp_path)
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", download_snapshot)
    module, processor = save_with_processor(tmp_path / "hub", "ViT", size=SQUARE_32)
    original_fingerprint = open_model("hf:owner/model", TORCH_OPTIONS).fingerprint
    config_path = tmp_path / "hub" / "processor_config.json"
    config_path.write_text("{}")
    assert open_model("hf:owner/model", TORCH_OPTIONS).fingerprint == original_fingerprint

    config = json.loads(processor.to_json_string()) | {"image_mean": MEAN, "image_std": STD}
    config_path.write_text(json.dumps({"image_processor": config}))
    model = open_model("hf:owner/model", TORCH_OPTIONS)
    assert model.fingerprint != original_fingerprint
    np.testing.assert_allclose(
        model.predict_batch(uint8_images), compute_expected_scores(module, uint8_images), atol=1e-5
    )


def test_multi_label_checkpoint_requires_tag(tmp_path, uint8_images):
    module, _ = save_with_processor(tmp_path, "ViT", size=32, image_mean=MEAN, image_std=STD)
    module.config.problem_type = "multi_label_classification"
    module.save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"multi_label_classification.*option tag"):
        open_model(tmp_path, TORCH_OPTIONS)
    model = open_model(tmp_path, ModelOptions(runtime="torch", tag="dog"))
    assert model.classes == ["not dog", "dog"]
    expected = compute_expected_scores(module, uint8_images)[:, 1:]
    np.testing.assert_allclose(model.predict_batch(uint8_images), expected, atol=1e-5)


def test_backbone_without_classifier_weights_is_rejected(tmp_path):
    save_transformers(tmp_path, transformers.ResNetModel, transformers.ViTImageProcessor())
    with pytest.raises(InputError, match="no weights for classifier"):
        open_model(tmp_path)


def test_custom_code_is_not_executed(tmp_path):
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors").touch()
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(InputError, match="custom code"):
        open_model(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_pickle_with_safetensors_suffix_is_not_loaded(tmp_path):
    torch.save(save_timm(tmp_path).state_dict(), tmp_path / "model.safetensors")
    with pytest.raises(InputError, match="SafetensorError"):
        open_model(tmp_path, TORCH_OPTIONS)


def test_invalid_checkpoint_or_options_are_rejected(tmp_path):
    with pytest.raises(InputError, match=r"config\.json"):
        open_model(tmp_path)
    save_timm(tmp_path)
    with pytest.raises(InputError, match="own preprocessing"):
        open_model(tmp_path, ModelOptions(mean=0.5))
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="safetensors"):
        open_model(tmp_path)
    with pytest.raises(InputError, match=r"Did you mean resnet50\.tv_in1k"):
        open_model("timm:resnet50.tv_in1")
