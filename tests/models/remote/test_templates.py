"""Runs through `request_template`, against mock services."""

import base64
import json
import subprocess
import sys

import numpy as np
import pytest

import pinprick
from pinprick import InputError
from pinprick.models.remote.template import RequestTemplate
from pinprick.verify import verify
from tests.models.remote.mocks import decode_png, make_linear_model, make_post_hook

IMAGES = np.random.default_rng(2).integers(100, 156, (6, 3, 8, 8), dtype=np.uint8)
NAMES = ["ant", "bee", "cat", "elephant"]
RUN_OPTIONS = {"attack": "rays", "eps": "12/255", "budget": 15, "access": "label"}
SECRET = "sk-s3cr3t-0123456789"
PROMPT = 'Say "ant", bee, cat or elephant.\n\\ It costs ${price}: \u00e9 $1'
CHAT_BODY = {
    "model": "vision-1",
    "api_key": SECRET,
    "messages": [
        {
            "role": "user",
            "content": [
                {"type": "text", "text": PROMPT},
                {"type": "image_url", "image_url": {"url": "${image_data_uri}"}},
            ],
        }
    ],
}
predict_logits = make_linear_model()


@pytest.fixture(scope="module")
def local_result():
    result = pinprick.evaluate(predict_logits, IMAGES, **RUN_OPTIONS)
    assert result.success.any()
    return result


@pytest.fixture
def start_chat_server(start_server):
    """`write_reply` takes the predicted name, and whether the image is a clean one."""

    def start_with_writer(write_reply):
        def respond(handler):
            text, image = json.loads(handler.body)["messages"][0]["content"]
            assert text["text"] == PROMPT
            encoded = image["image_url"]["url"].removeprefix("data:image/png;base64,")
            pixels = decode_png(base64.b64decode(encoded, validate=True))
            is_clean = (np.rint(pixels * 255) == IMAGES).all(axis=(1, 2, 3)).any()
            content = write_reply(NAMES[predict_logits(pixels[None]).argmax()], is_clean)
            if isinstance(content, tuple):
                return content
            return 200, {"choices": [{"message": {"content": content, "refusal": None}}]}

        return start_server(request_hook=make_post_hook(respond)).get_url() + "/v1/chat/completions"

    return start_with_writer


def run_chat(url, **options):
    options = {"request_template": CHAT_BODY, "classes": NAMES} | options
    return pinprick.evaluate(url, IMAGES, **RUN_OPTIONS, **options)


def test_chat_api_from_command_line(start_chat_server, local_result, tmp_path):
    url = start_chat_server(
        lambda name, is_clean: name.title() if is_clean else f"The image shows a **{name}**."
    )
    (tmp_path / "chat.json").write_text(json.dumps(CHAT_BODY))
    (tmp_path / "classes.txt").write_text("\n".join(NAMES))
    np.savez(tmp_path / "images.npz", images=IMAGES)
    command = [sys.executable, "-m", "pinprick", "run", url, "images.npz", "--out=run"]
    command += ["--request-template=chat.json", "--classes=classes.txt"]
    command += [f"--{name}={value}" for name, value in RUN_OPTIONS.items()]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
    result = pinprick.load(tmp_path / "run")
    assert np.array_equal(result.queries, local_result.queries)
    assert np.array_equal(result.adversarial, local_result.adversarial)
    assert not verify(tmp_path / "run", url, request_template=CHAT_BODY).failures


@pytest.mark.parametrize("reply", ["A cat or a bee", "ant, bee", "Not a cat", "A wolf", "2", ""])
def test_ambiguous_or_unmatched_reply_is_an_error(start_chat_server, reply):
    result = run_chat(start_chat_server(lambda name, is_clean: name if is_clean else reply))
    assert result.status.tolist() == ["error"] * len(IMAGES)


def test_null_content_is_an_abstention(start_chat_server):
    result = run_chat(start_chat_server(lambda name, is_clean: name if is_clean else None))
    assert result.status.tolist() == ["not_found"] * len(IMAGES)


@pytest.mark.parametrize(
    "reply",
    [f"Your key is {SECRET}", (422, {"detail": [{"input": CHAT_BODY}]}), (200, [SECRET, 1])],
)
def test_echoed_template_is_not_saved_or_printed(start_chat_server, tmp_path, reply):
    url = start_chat_server(lambda name, is_clean: name if is_clean else reply)
    result = run_chat(url, out=tmp_path)
    assert "REDACTED" in " ".join(result.warnings)
    assert "s3cr3t" not in str(result) + " ".join(result.warnings)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert not [path for path in files if b"s3cr3t" in path.read_bytes()]


def test_only_a_changed_template_refuses_resume(start_chat_server, tmp_path):
    url, path = start_chat_server(lambda name, _: name), tmp_path / "chat.json"
    for indent in (None, 2):
        path.write_text(json.dumps(CHAT_BODY, indent=indent, sort_keys=bool(indent)))
        assert run_chat(url, request_template=path, out=tmp_path / "run").complete
    path.write_text(json.dumps(CHAT_BODY | {"model": "vision-2"}))
    with pytest.raises(InputError, match="differs in its model"):
        run_chat(url, request_template=path, out=tmp_path / "run")


@pytest.mark.parametrize(
    ("text", "options", "read_batch"),
    [
        ('{"x": "${tensor}"}', {}, np.array),
        ('{"x": ${tensor}}', {"pixel_range": 255}, lambda x: np.array(x) / 255),
        (
            '{"x": {"image": ${tensor[0]}}}',
            {"input_shape": "8,8,3", "input_dtype": "uint8"},
            lambda x: np.array(x["image"]).transpose(2, 0, 1)[None] / 255,
        ),
        ('{"x": [${image_base64}]}', {}, lambda x: decode_png(base64.b64decode(x[0]))[None]),
        ('{"x": "png:${image_base64}"}', {}, lambda x: decode_png(base64.b64decode(x[4:]))[None]),
    ],
)
def test_placeholder_becomes_json_value(
    start_server, local_result, tmp_path, text, options, read_batch
):
    def respond(handler):
        return 200, {"y": predict_logits(read_batch(json.loads(handler.body)["x"])).tolist()}

    path = tmp_path / "body.json"
    path.write_text(text, encoding="utf-16")
    url = start_server(request_hook=make_post_hook(respond)).get_url("png")
    result = pinprick.evaluate(
        url, IMAGES, request_template=path, reply_path="y", **RUN_OPTIONS, **options
    )
    assert np.array_equal(result.adversarial, local_result.adversarial)


def test_substituted_value_cannot_change_the_structure():
    body = RequestTemplate({"a": "<${image_base64}>", "${image_base64}": 1.5}).render_body(
        {"${image_base64}": '", "b": "\\1'}
    )
    assert json.loads(body) == {"a": '<", "b": "\\1>', "${image_base64}": 1.5}


@pytest.mark.parametrize(
    ("content", "options", "expected_message"),
    [
        (b'{"key": "s3cr3t",\n"x": "${image}"}', {}, "no placeholder"),
        (b'{"key": "s3cr3t",\n"x": "${tensor}",}', {}, "line 2 is not valid JSON"),
        (b'{"key": "s3cr3t\xe9", "x": "${tensor}"}', {}, "not valid UTF-8"),
        (b'{"x": "s3cr3t ${tensor}"}', {}, "whole value"),
        (b'["${tensor}", "${image_base64}"]', {}, "Remove one"),
        (b"[" * 500 + b'"${tensor}"' + b"]" * 500, {}, "cannot be sent as JSON"),
        (b'{"prompt": "s3cr3t", "x": "${image_base64}"}', {}, "--classes"),
        (b'["${image_base64}"]', {"reply_path": None}, "requires --reply-path"),
        (b'["${image_base64}"]', {"mean": 0.5}, "takes image files"),
        (b'["${image_base64}"]', {"input_dtype": "uint8"}, "does not apply"),
        (b'["${tensor}"]', {"request_field": "x"}, "does not apply"),
        (b"", {"request_template": ["s3cr3t", "${tensor}"]}, "a file path or a dict"),
        (b"", {"request_template": "missing.json"}, "Could not read"),
        (b"", {"request_template": '{"key": "s3cr3t"}'}, "not JSON text"),
        (b"", {"request_template": {"key": "s3cr3t"}, "protocol": "png"}, "does not apply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_template_is_rejected_without_quoting_it(
    start_server, tmp_path, content, options, expected_message
):
    server, path = start_server(), tmp_path / "body.json"
    path.write_bytes(content)
    options = {"request_template": path, "reply_path": "y"} | options
    with pytest.raises(InputError, match=expected_message) as raised:
        pinprick.evaluate(server.get_url("png"), IMAGES, **options)
    assert "s3cr3t" not in str(raised.value)
    assert not server.requests
