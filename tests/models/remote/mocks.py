"""A loopback server that implements every protocol, with configurable latency and faults.

with MockServer(latency=0.05) as server:        # on threads of this process
    pinprick.evaluate(server.get_url("oip"), images)
    server.images                               # the number of images received

with start_mock_process(latency=0.05, max_batch_size=1) as root:   # in a subprocess, for benchmarks
    pinprick.evaluate(root + PATHS["oip"], images)
    httpx.get(root + "/count").json()["images"]
"""

import base64
import email
import io
import json
import random
import socket
import struct
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import numpy as np
from PIL import Image

PATHS = {
    "oip": "/v2/models/toy",
    "tf-serving": "/v1/models/toy",
    "huggingface": "/hf",
    "png": "/classify",
}
FAULTS = ("429", "503", "reset", "hang")
TF_DTYPES = {"FP16": "DT_HALF", "FP32": "DT_FLOAT", "UINT8": "DT_UINT8", "BYTES": "DT_STRING"}
OIP_DTYPES = {"FP16": "<f2", "FP32": "<f4", "FP64": "<f8", "UINT8": "u1"}


def make_linear_model(shape=(3, 8, 8), class_count=4):
    """The logits are exact integer sums, so they do not depend on the batch size."""
    weights = np.random.default_rng(0).integers(-8, 9, (int(np.prod(shape)), class_count))

    def predict_logits(batch):
        levels = np.rint(batch.reshape(len(batch), -1) * 255).astype(np.int64)
        return ((levels - 128) @ weights / 2048).astype(np.float32)

    return predict_logits


def compute_softmax(logits):
    exponentials = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return exponentials / exponentials.sum(axis=-1, keepdims=True)


def decode_png(data):
    return decode_file(data, "PNG")


def decode_file(data, file_format):
    levels = np.atleast_3d(np.asarray(Image.open(io.BytesIO(data), formats=[file_format])))
    return levels.transpose(2, 0, 1).astype(np.float32) / 255


def write_response(handler, status, body=b"", headers=None):
    """Write a complete response. `body` is bytes or a JSON-serializable value."""
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    lines = [f"HTTP/1.1 {status} Status", f"Content-Length: {len(body)}"]
    lines += [f"{name}: {value}" for name, value in (headers or {}).items()]
    handler.wfile.write("\r\n".join(lines).encode() + b"\r\n\r\n" + body)


def make_post_hook(respond):
    """A `request_hook` that answers each POST with the (status, body) of `respond(handler)`."""

    def respond_to_post(handler):
        if handler.command == "POST":
            write_response(handler, *respond(handler))
        return handler.command == "POST"

    return respond_to_post


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.mock.connections.append(self.connection)
        with suppress(OSError):
            super().handle()

    def do_GET(self):
        size = int(self.headers.get("Content-Length", 0))
        self.body = self.rfile.read(size)
        if len(self.body) == size:
            self.server.mock.handle_request(self)

    do_POST = do_GET

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


@dataclass
class MockServer:
    model: object = None
    """Takes float32 (n, C, H, W) in [0, 1]. Default: `make_linear_model(shape)`."""
    shape: tuple = (3, 8, 8)
    names: tuple = ("ant", "bee", "cat", "dog")
    latency: float = 0.0
    fault_rate: float = 0.0
    """The fraction of requests that fail with one of `faults`, after their images are counted."""
    faults: tuple = FAULTS
    max_batch_size: int | None = None
    """Triton's `max_batch_size`; 0 means that the model has no batch axis."""
    binary: bool = True
    metadata: bool = True
    datatype: str = "FP32"
    channels_last: bool = False
    request_hook: object = None
    """Called with each request's handler before routing. Returns True if it wrote the response."""
    port: int = 0
    ssl_context: object = None

    images: int = 0
    requests: list = field(default_factory=list)
    """The (time, method, path, headers) of each request."""
    connections: list = field(default_factory=list)
    max_in_flight: int = 0
    injected_faults: list = field(default_factory=list)

    def __enter__(self):
        self.model = self.model or make_linear_model(self.shape, len(self.names))
        self._lock, self._rng, self._in_flight_count = threading.Lock(), random.Random(0), 0
        self._server = _Server(("127.0.0.1", self.port), _Handler)
        if self.ssl_context:
            self._server.socket = self.ssl_context.wrap_socket(
                self._server.socket, server_side=True
            )
        self._server.mock, self.port = self, self._server.server_port
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
        for connection in self.connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def get_url(self, protocol=None):
        scheme = "https" if self.ssl_context else "http"
        return f"{scheme}://127.0.0.1:{self.port}{PATHS.get(protocol, '')}"

    def handle_request(self, handler):
        self.requests.append((time.monotonic(), handler.command, handler.path, handler.headers))
        if self.request_hook and self.request_hook(handler):
            return
        path = urlsplit(handler.path).path
        if path == "/count":
            write_response(handler, 200, {"images": self.images})
            return
        try:
            response = (
                self._get_metadata(path)
                if handler.command == "GET"
                else self._route_inference(path, handler)
            )
        except (KeyError, ValueError) as error:
            response = 400, {"error": repr(error)}
        with self._lock:
            has_fault = self._rng.random() < self.fault_rate
            fault = self._rng.choice(self.faults) if has_fault else None
        if fault is None:
            write_response(handler, *response)
        else:
            self._inject_fault(handler, fault)

    def _inject_fault(self, handler, fault):
        self.injected_faults.append(fault)
        if fault in ("429", "503"):
            write_response(handler, int(fault), b"<html>Later</html>", {"Retry-After": "0"})
            return
        handler.close_connection = True
        if fault == "hang":
            handler.connection.recv(1)  # Blocks until the client disconnects.
        else:
            linger = struct.pack("ii", 1, 0)
            handler.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
            handler.connection.close()

    def _get_metadata(self, path):
        channels, height, width = self.shape
        dimensions = [height, width, channels] if self.channels_last else list(self.shape)
        batch_axis = [] if self.max_batch_size == 0 else [-1]
        if not self.metadata:
            return 404, {"detail": "Not Found"}
        if path == "/v2":
            extensions = ["binary_tensor_data", "model_configuration"]
            return 200, {"name": "mock", "version": "1", "extensions": extensions * self.binary}
        if path == PATHS["oip"]:
            input_tensor = {
                "name": "pixels",
                "datatype": self.datatype,
                "shape": batch_axis + dimensions,
            }
            output_tensor = {
                "name": "logits",
                "datatype": "FP32",
                "shape": [*batch_axis, len(self.names)],
            }
            return 200, {
                "name": "toy",
                "platform": "mock",
                "inputs": [input_tensor],
                "outputs": [output_tensor],
            }
        if path == PATHS["oip"] + "/config" and self.max_batch_size is not None:
            return 200, {"name": "toy", "max_batch_size": self.max_batch_size}
        if path == PATHS["tf-serving"] + "/metadata":
            dtype = TF_DTYPES[self.datatype]
            sizes = [-1] if dtype == "DT_STRING" else [-1, *dimensions]
            tensor = {"dtype": dtype, "tensor_shape": {"dim": [{"size": str(n)} for n in sizes]}}
            signatures = {"signature_def": {"serving_default": {"inputs": {"pixels": tensor}}}}
            return 200, {"model_spec": {"version": "1"}, "metadata": {"signature_def": signatures}}
        return 404, {"detail": "Not Found"}

    def _route_inference(self, path, handler):
        routes = {
            PATHS["oip"] + "/infer": self._handle_oip,
            PATHS["tf-serving"] + ":predict": self._handle_tf_serving,
            PATHS["huggingface"]: self._handle_hugging_face,
            PATHS["png"]: self._handle_png,
        }
        return routes[path](handler) if path in routes else (404, {"detail": "Not Found"})

    def _predict_batch(self, batch):
        with self._lock:
            self.images += len(batch)
            self._in_flight_count += 1
            self.max_in_flight = max(self.max_in_flight, self._in_flight_count)
        time.sleep(self.latency)
        with self._lock:
            self._in_flight_count -= 1
        return self.model(batch)

    def _predict_tensor(self, tensor):
        if self.max_batch_size is not None and len(tensor) > max(self.max_batch_size, 1):
            raise ValueError(f"inference request batch-size must be <= {self.max_batch_size}")
        tensor = tensor.astype(np.float32) / (255 if tensor.dtype == np.uint8 else 1)
        return self._predict_batch(tensor.transpose(0, 3, 1, 2) if self.channels_last else tensor)

    def _handle_oip(self, handler):
        json_length = int(handler.headers.get("Inference-Header-Content-Length", len(handler.body)))
        request = json.loads(handler.body[: json_length if self.binary else None])
        (input_tensor,) = request["inputs"]
        if (input_tensor["name"], input_tensor["datatype"]) != ("pixels", self.datatype):
            raise ValueError("unexpected inference input")
        if "data" in input_tensor:
            tensor = np.array(input_tensor["data"], OIP_DTYPES[self.datatype])
        else:
            binary_data = handler.body[
                json_length : json_length + input_tensor["parameters"]["binary_data_size"]
            ]
            tensor = np.frombuffer(binary_data, OIP_DTYPES[self.datatype])
        tensor = tensor.reshape(input_tensor["shape"])
        logits = (
            self._predict_tensor(tensor[None])[0]
            if self.max_batch_size == 0
            else self._predict_tensor(tensor)
        )
        output = {"name": "logits", "datatype": "FP32", "shape": logits.shape}
        if not request.get("parameters", {}).get("binary_data_output"):
            return 200, {"outputs": [output | {"data": logits.tolist()}]}
        output["parameters"] = {"binary_data_size": logits.nbytes}
        json_data = json.dumps({"outputs": [output]}).encode()
        return (
            200,
            json_data + logits.tobytes(),
            {"Inference-Header-Content-Length": len(json_data)},
        )

    def _handle_tf_serving(self, handler):
        rows = json.loads(handler.body)["instances"]
        if self.datatype == "BYTES":
            logits = self._predict_batch(
                np.stack([decode_png(base64.b64decode(row["b64"])) for row in rows])
            )
        else:
            logits = self._predict_tensor(np.array(rows, OIP_DTYPES[self.datatype]))
        return 200, {"predictions": logits.tolist()}

    def _rank_classes(self, png):
        scores = compute_softmax(self._predict_batch(decode_png(png)[None])[0].astype(float))
        order = np.argsort(-scores, kind="stable")
        return [{"label": self.names[index], "score": scores[index]} for index in order]

    def _handle_hugging_face(self, handler):
        request = json.loads(handler.body)
        top_k = request.get("parameters", {}).get("top_k", 5)
        return 200, self._rank_classes(base64.b64decode(request["inputs"]))[:top_k]

    def _handle_png(self, handler):
        """The image is the body, the form's `photo` file, or base64 at `input.photo`."""
        content_type = handler.headers["Content-Type"]
        if content_type == "application/json":
            png = base64.b64decode(json.loads(handler.body)["input"]["photo"])
        elif content_type.startswith("multipart/form-data"):
            form = email.message_from_bytes(
                f"Content-Type: {content_type}\r\n\r\n".encode() + handler.body
            )
            parts = {p.get_param("name", header="Content-Disposition"): p for p in form.walk()}
            png = parts["photo"].get_payload(decode=True)
        else:
            png = handler.body
        ranking = self._rank_classes(png)
        return 200, {"result": {"best": ranking[0]["label"], "ranking": ranking}}


@contextmanager
def start_mock_process(**settings):
    """Run `MockServer(**settings)` in a subprocess, and yield its root URL."""
    command = [sys.executable, __file__, json.dumps(settings)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield process.stdout.readline().decode().strip()


if __name__ == "__main__":
    with MockServer(**json.loads(sys.argv[1])) as mock:
        print(mock.get_url(), flush=True)
        sys.stdin.read()
