import base64
import json
import struct

import numpy as np
import pytest

import pinprick
from pinprick.errors import InputError, ModelError
from pinprick.models.fingerprints import compute_fingerprint
from pinprick.pixels import InputSize, to_float
from tests.models.remote.mocks import (
    compute_softmax,
    decode_png,
    make_linear_model,
    make_post_hook,
    write_response,
)

CLASS_NAMES = ("ant", "bee", "cat", "dog")


def compute_expected_logits(image_batch):
    return make_linear_model(image_batch.shape[1:])(to_float(image_batch))


def get_post_headers(server):
    return [headers for _, method, _, headers in server.requests if method == "POST"]


def make_inference_hook(body, headers=None, handlers=None):
    def respond_to_post(handler):
        if handler.command == "POST":
            if handlers is not None:
                handlers.append(handler)
            write_response(handler, 200, body, headers)
        return handler.command == "POST"

    return respond_to_post


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("datatype", ["FP32", "FP16", "FP64", "UINT8"])
@pytest.mark.parametrize("channels_last", [True, False])
def test_oip_input_format_matches_metadata(
    start_server, open_remote_model, image_batch, binary, datatype, channels_last
):
    server = start_server(binary=binary, datatype=datatype, channels_last=channels_last)
    model = open_remote_model(server.get_url("oip"))
    assert np.array_equal(model.predict_batch(image_batch), compute_expected_logits(image_batch))
    assert model.input_size == InputSize(3, 8, 8)
    assert model.requires_uint8 == (datatype == "UINT8")
    (headers,) = get_post_headers(server)
    assert ("Inference-Header-Content-Length" in headers) == binary
    assert server.images == len(image_batch)


@pytest.mark.parametrize("protocol", ["oip", "tf-serving"])
def test_json_encoding_of_float_pixels_is_lossless(start_server, open_remote_model, protocol):
    pixels = np.random.default_rng(0).random((2, 3, 8, 8), np.float32)
    received = []
    server = start_server(binary=False, model=lambda x: received.append(x) or np.zeros((2, 4)))
    open_remote_model(server.get_url(protocol)).predict_batch(pixels.copy())
    assert np.array_equal(received[0], pixels)


@pytest.mark.parametrize("protocol", ["oip", "tf-serving"])
def test_mean_and_std_are_applied_before_sending(
    start_server, open_remote_model, image_batch, protocol
):
    received = []
    server = start_server(model=lambda x: received.append(x) or np.zeros((3, 4), np.float32))
    open_remote_model(server.get_url(protocol), {"mean": "0.5,0.25,0", "std": 0.5}).predict_batch(
        image_batch
    )
    expected = (image_batch / 255 - np.reshape([0.5, 0.25, 0], (3, 1, 1))) / 0.5
    assert np.allclose(received[0], expected, atol=1e-6)


def test_options_replace_missing_metadata(start_server, open_remote_model, image_batch):
    server = start_server(metadata=False, binary=False, datatype="UINT8", channels_last=True)
    input_options = {"input_name": "pixels", "input_shape": "8,8,3", "input_dtype": "uint8"}
    model = open_remote_model(server.get_url("oip") + "/infer", **input_options)
    assert np.array_equal(model.predict_batch(image_batch), compute_expected_logits(image_batch))
    with pytest.raises(ModelError, match="unexpected inference input"):
        open_remote_model(server.get_url("oip")).predict_batch(image_batch)


@pytest.mark.parametrize(("max_batch_size", "expected_max_batch"), [(2, 2), (0, 1)])
@pytest.mark.parametrize("channels_last", [True, False])
def test_triton_max_batch_size_is_applied(
    start_server, open_remote_model, image_batch, max_batch_size, expected_max_batch, channels_last
):
    model = open_remote_model(
        start_server(max_batch_size=max_batch_size, channels_last=channels_last).get_url("oip")
    )
    assert model.max_batch_size == expected_max_batch
    assert np.array_equal(
        model.predict_batch(image_batch[:expected_max_batch]),
        compute_expected_logits(image_batch[:expected_max_batch]),
    )


def test_transient_failure_is_not_treated_as_missing_metadata(start_server, open_remote_model):
    server = start_server(max_batch_size=2, fault_rate=0.5, faults=("429", "503", "reset"))
    assert open_remote_model(server.get_url("oip")).max_batch_size == 2
    assert server.injected_faults


def test_oip_selects_scores_among_binary_outputs(start_server, open_remote_model, image_batch):
    logits, names = (
        compute_expected_logits(image_batch),
        b"".join(struct.pack("<I", 3) + b"cat" for _ in image_batch),
    )
    outputs = [
        {"name": "class", "datatype": "BYTES", "shape": [3, 1]},
        {"name": "features", "datatype": "FP32", "shape": [3, 1], "data": [0, 0, 0]},
        {"name": "logits", "datatype": "FP32", "shape": [3, 4]},
    ]
    outputs[0]["parameters"] = {"binary_data_size": len(names)}
    outputs[2]["parameters"] = {"binary_data_size": logits.nbytes}
    json_data = json.dumps({"outputs": outputs}).encode()
    length_header = {"Inference-Header-Content-Length": len(json_data)}
    url = start_server(
        request_hook=make_inference_hook(json_data + names + logits.tobytes(), length_header)
    ).get_url("oip")
    assert np.array_equal(open_remote_model(url).predict_batch(image_batch), logits)
    assert open_remote_model(url, output_name="class").predict_batch(image_batch) == ["cat"] * 3
    with pytest.raises(ModelError, match="class, features, logits"):
        open_remote_model(url, output_name="scores").predict_batch(image_batch)


def test_oip_parses_null_as_nan_and_integer_column_as_labels(
    start_server, open_remote_model, image_batch
):
    def predict_from_output(datatype, data):
        body = {"outputs": [{"name": "y", "datatype": datatype, "shape": [3, 1], "data": data}]}
        return open_remote_model(
            start_server(request_hook=make_inference_hook(body)).get_url("oip")
        ).predict_batch(image_batch)

    assert np.array_equal(
        predict_from_output("FP32", [1, None, 0]), [[1], [np.nan], [0]], equal_nan=True
    )
    assert predict_from_output("INT64", [2, 0, 1]) == [2, 0, 1]


@pytest.mark.parametrize("binary", [True, False])
def test_oip_sends_png_files_to_bytes_input(start_server, open_remote_model, image_batch, binary):
    body = {"outputs": [{"name": "y", "datatype": "INT64", "shape": [1], "data": [2]}]}
    handlers = []
    server = start_server(metadata=False, request_hook=make_inference_hook(body, handlers=handlers))
    assert open_remote_model(server.get_url("oip"), input_dtype="png", binary=binary).predict_batch(
        image_batch[:1]
    ) == [2]
    if binary:
        binary_data = handlers[0].body[
            int(handlers[0].headers["Inference-Header-Content-Length"]) :
        ]
        assert struct.unpack("<I", binary_data[:4]) == (len(binary_data) - 4,)
    png = (
        binary_data[4:]
        if binary
        else base64.b64decode(json.loads(handlers[0].body)["inputs"][0]["data"][0])
    )
    assert np.array_equal(decode_png(png), to_float(image_batch[0]))


@pytest.mark.parametrize("datatype", ["FP32", "UINT8", "BYTES"])
@pytest.mark.parametrize("url_suffix", ["", ":predict"])
def test_tf_serving_input_format_matches_metadata(
    start_server, open_remote_model, image_batch, datatype, url_suffix
):
    model = open_remote_model(
        start_server(datatype=datatype, channels_last=True).get_url("tf-serving") + url_suffix
    )
    assert np.array_equal(model.predict_batch(image_batch), compute_expected_logits(image_batch))
    assert model.requires_uint8 == (datatype != "FP32")


def test_tf_serving_parses_multiple_outputs_and_nan_literal(
    start_server, open_remote_model, image_batch
):
    body = b'{"predictions": [{"classes": 1, "probabilities": [NaN, 0.5]}]}'
    url = start_server(request_hook=make_inference_hook(body)).get_url("tf-serving")
    assert np.array_equal(
        open_remote_model(url).predict_batch(image_batch[:1]), [[np.nan, 0.5]], equal_nan=True
    )
    assert open_remote_model(url, output_name="classes").predict_batch(image_batch[:1]) == [1]


@pytest.mark.parametrize("channels", [1, 3])
def test_hugging_face_returns_the_top_k_by_name(
    start_server, open_remote_model, image_batch, channels
):
    image = image_batch[:1, :channels]
    server = start_server(shape=image.shape[1:])
    model = open_remote_model(server.get_url("huggingface"), protocol="huggingface", top_k=2)
    scores = dict(
        zip(
            CLASS_NAMES,
            compute_softmax(compute_expected_logits(image)[0].astype(float)),
            strict=True,
        )
    )
    assert model.predict_batch(image) == [
        {n: scores[n] for n in sorted(scores, key=scores.get)[-2:]}
    ]
    assert (model.max_batch_size, model.requires_uint8) == (1, True)


@pytest.mark.parametrize(
    "request_options",
    [{}, {"request_field": "photo"}, {"request_field": "input.photo", "request_format": "json"}],
)
def test_png_request_formats_return_expected_labels(
    start_server, open_remote_model, image_batch, request_options
):
    model = open_remote_model(
        start_server().get_url("png"), reply_path="result.best", **request_options
    )
    assert [model.predict_batch(image[None])[0] for image in image_batch] == [
        CLASS_NAMES[index] for index in compute_expected_logits(image_batch).argmax(axis=1)
    ]


def test_content_type_header_applies_only_to_raw_png_body(
    start_server, open_remote_model, image_batch
):
    server = start_server()
    for field, content_type in (
        (None, "application/octet-stream"),
        ("photo", "multipart/form-data"),
    ):
        endpoint_options = {"request_field": field, "headers": {"Content-Type": content_type}}
        open_remote_model(
            server.get_url("png"), reply_path="result.best", **endpoint_options
        ).predict_batch(image_batch[:1])
        assert get_post_headers(server)[-1]["Content-Type"].startswith(content_type)


DUPLICATE_LABEL_SCORES = [
    {"label": n, "score": s} for n, s in (("crane", 0.6), ("owl", 0.3), ("crane", 0.1))
]


@pytest.mark.parametrize(
    ("body", "path", "expected"),
    [
        ({"id": 3}, "id", 3),
        ({"nsfw": True}, "nsfw", 1),
        ({"p": 0.25}, "p", [0.25]),
        ({"p": 1}, "[p]", [1.0]),
        ({"p": [0, 1, 0]}, "p", [0.0, 1.0, 0.0]),
        ({"cat": 1, "dog": 0}, "@", {"cat": 1.0, "dog": 0.0}),
        ({"label": "cat", "score": 0.9}, "@", {"cat": 0.9}),
        (DUPLICATE_LABEL_SCORES, "@", {"crane": 0.6, "owl": 0.3}),
        ({"p": [[0.25, 0.75]]}, "p", [0.25, 0.75]),
        ({"p": {"cat": {"confidence": 0.9, "class_id": 4}}}, "p", {"cat": 0.9}),
        ({"r": None}, "r.label", {}),
        ({"r": []}, "r[0].label", {}),
        ({"r": [{"label": "cat", "score": 0.2}]}, "r[?score > `0.5`].label | [0]", {}),
        ({"r": [{"tag": "cat", "p": 0.9}]}, "r[].{label: tag, score: p}", {"cat": 0.9}),
        ({"label": None}, "label", {}),
        ({"r": []}, "r", {}),
        ({"r": []}, "r[0].label", {}),
    ],
)
def test_reply_path_selects_label_or_scores(
    start_server, open_remote_model, image_batch, body, path, expected
):
    model = open_remote_model(
        start_server(request_hook=make_inference_hook(body)).get_url("png"), reply_path=path
    )
    (prediction,) = model.predict_batch(image_batch[:1])
    prediction = prediction.tolist() if isinstance(prediction, np.ndarray) else prediction
    assert repr(prediction) == repr(expected)


@pytest.mark.parametrize(
    ("body", "path"),
    [
        ({"tag": "cat"}, "label"),
        ({"error": {"code": None}}, "result.label"),
        ({"label": 3, "confidence": 0.9}, "@"),
        ({"ids": [7]}, "ids"),
    ],
)
def test_invalid_reply_path_error_includes_response(
    start_server, open_remote_model, image_batch, body, path
):
    model = open_remote_model(
        start_server(request_hook=make_inference_hook(body)).get_url("png"), reply_path=path
    )
    with pytest.raises(ModelError, match="--reply-path") as raised:
        model.predict_batch(image_batch[:1])
    assert json.dumps(body) in str(raised.value)


@pytest.mark.parametrize("protocol", ["oip", "tf-serving", "huggingface"])
@pytest.mark.parametrize(
    "body",
    [
        b"<html>",
        b"[" * 100_000,
        [None],
        [[]],
        {"outputs": [], "predictions": []},
        {"outputs": [{"name": "y", "datatype": "FP32", "shape": [1, 4], "data": [1]}]},
        {"predictions": [[0.5, 0.5], [0.5, 0.5]]},
        [{"label": "cat", "score": 10**400}],
    ],
    ids=range(8),
)
def test_malformed_response_raises_model_error(
    start_server, open_remote_model, image_batch, protocol, body
):
    model = open_remote_model(
        start_server(request_hook=make_inference_hook(body)).get_url(protocol), protocol=protocol
    )
    with pytest.raises(ModelError):
        model.predict_batch(image_batch[:1])


@pytest.mark.parametrize(
    ("protocol", "endpoint_options", "expected_message"),
    [
        ("png", {}, "--reply-path"),
        ("png", {"reply_path": "a.0"}, "JMESPath"),
        ("png", {"reply_path": "a", "request_format": "json"}, "--request-field"),
        ("png", {"reply_path": "a", "model_options": {"mean": 0.5}}, "image files"),
        ("png", {"protocol": "oip"}, "/v2/models/NAME"),
        ("png", {"reply_path": "a", "request_format": "base64", "request_field": "b"}, "no effect"),
        ("png", {"protocol": "gradio"}, "gradio_api/call/NAME"),
        ("png", {"protocol": "bentoml"}, "schema.json"),
        ("oip", {"image_format": "jpeg"}, "takes tensors"),
        ("oip", {"top_k": 3}, "top_k=3 does not apply"),
        ("oip", {"input_shape": "3,8,3"}, "channels_last"),
        ("tf-serving", {"signature": "other"}, "serving_default"),
    ],
)
def test_invalid_options_are_rejected_before_first_query(
    start_server, open_remote_model, protocol, endpoint_options, expected_message
):
    server = start_server()
    with pytest.raises(InputError, match=expected_message):
        open_remote_model(server.get_url(protocol), **endpoint_options)
    assert not get_post_headers(server)


def test_fingerprint_depends_only_on_options_that_affect_predictions(
    start_server, open_remote_model
):
    url = start_server().get_url("oip")
    equivalent_models = [
        open_remote_model(url),
        open_remote_model(url, concurrency=9, binary=False, headers={"Key": "rotated"}),
    ]
    different_models = [
        open_remote_model(url, {"mean": 0.5}),
        open_remote_model(url + "?version=2"),
        open_remote_model(url + "?version=3"),
    ]
    assert len({model.fingerprint for model in equivalent_models}) == 1
    assert len({model.fingerprint for model in equivalent_models + different_models}) == 4


def test_bad_request_error_describes_request_format(start_server, open_remote_model, image_batch):
    server = start_server(
        request_hook=lambda handler: (
            write_response(handler, 400, {"error": "expected JSON"}) or True
        )
    )
    model = open_remote_model(server.get_url("png"), reply_path="label", request_field="photo")
    with pytest.raises(ModelError, match=r"expected JSON.*multipart field 'photo'.*request-format"):
        model.predict_batch(image_batch[:1])


@pytest.mark.parametrize(
    ("protocol", "options", "expected_parts"),
    [
        (
            "oip",
            {"input_dtype": "png", "output_name": "y"},
            ["Open Inference Protocol", None, "y", None],
        ),
        (
            "tf-serving",
            {"input_dtype": "png"},
            ["TensorFlow Serving", None, None, "serving_default", "1"],
        ),
        ("huggingface", {"top_k": 3}, ["Hugging Face endpoint", 3]),
        ("png", {"request_field": "photo", "reply_path": "a"}, ["HTTP API", "photo", "a"]),
    ],
)
def test_fingerprint_parts_match_saved_runs(
    start_server, open_remote_model, protocol, options, expected_parts
):
    url = start_server().get_url(protocol)
    model = open_remote_model(url, protocol=protocol, **options)
    assert model.fingerprint == compute_fingerprint(url, *expected_parts)


def assert_matches_local_run(url, **options):
    images = np.random.default_rng(2).integers(100, 156, (4, 3, 8, 8), dtype=np.uint8)
    run_options = {"attack": "square", "eps": "8/255", "budget": 10}
    expected = pinprick.evaluate(make_linear_model(), images, **run_options)
    result = pinprick.evaluate(url, images, **run_options, **options)
    assert expected.success.any()
    assert result.status.tolist() == expected.status.tolist()
    assert np.array_equal(result.adversarial, expected.adversarial)


def compute_probabilities(png):
    return compute_softmax(make_linear_model()(decode_png(png)[None])[0].astype(float)).tolist()


def test_roboflow_format_is_reached_by_request_options(start_server):
    def respond(handler):
        assert handler.path == "/animals/2?api_key=k3y"
        assert handler.headers["Content-Type"] == "application/x-www-form-urlencoded"
        scores = compute_probabilities(base64.b64decode(handler.body, validate=True))
        predictions = [
            {"class": name, "class_id": index, "confidence": scores[index]}
            for index, name in enumerate(CLASS_NAMES)
        ]
        return 200, {"top": CLASS_NAMES[np.argmax(scores)], "predictions": predictions}

    url = start_server(request_hook=make_post_hook(respond)).get_url() + "/animals/2?api_key=k3y"
    assert_matches_local_run(url, request_format="base64", reply_path="predictions")


def test_class_list_takes_precedence_over_field_names(start_server):
    names = ["id", "passport", "score", "visa"]

    def respond(handler):
        return 200, dict(zip(names, compute_probabilities(handler.body), strict=True))

    url = start_server(request_hook=make_post_hook(respond)).get_url("png")
    assert_matches_local_run(url, reply_path="@", classes=names)
    with pytest.raises(InputError, match="neither a label nor scores"):
        assert_matches_local_run(url, reply_path="@")


@pytest.mark.parametrize(
    ("shape", "options"),
    [([-1, -1], {}), ([-1, -1], {"binary": True}), ([-1], {"input_dtype": "png"})],
)
def test_triton_dali_receives_file_bytes_as_uint8(start_server, shape, options):
    def handle_request(handler):
        if handler.path == "/v2/models/toy":
            inputs = [{"name": "INPUT", "datatype": "UINT8", "shape": shape}]
            write_response(handler, 200, {"inputs": inputs})
            return True
        return make_post_hook(respond)(handler)

    def respond(handler):
        json_length = int(handler.headers.get("Inference-Header-Content-Length", len(handler.body)))
        (tensor,) = json.loads(handler.body[:json_length])["inputs"]
        png = handler.body[json_length:] or bytes(tensor["data"])
        assert (tensor["datatype"], tensor["shape"]) == ("UINT8", [1, len(png)][-len(shape) :])
        output = {"name": "OUTPUT", "datatype": "FP64", "shape": [1, 4][-len(shape) :]}
        return 200, {"outputs": [output | {"data": compute_probabilities(png)}]}

    server = start_server(request_hook=handle_request, binary=False)
    assert_matches_local_run(server.get_url("oip"), **options)


def test_tf_serving_half_precision_input_is_rejected(start_server):
    server = start_server(datatype="FP16")
    with pytest.raises(InputError, match=r"DT_HALF.*float32"):
        assert_matches_local_run(server.get_url("tf-serving"))
    assert not get_post_headers(server)
