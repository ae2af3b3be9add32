"""Execute an ONNX graph with OpenVINO."""

import sys
import threading
from typing import Any

from numpy.typing import NDArray

from pinprick.errors import InputError
from pinprick.imports import import_optional
from pinprick.models.onnx.sessions import Graph
from pinprick.models.options import ModelOptions


def import_openvino() -> Any:
    """Import OpenVINO without telemetry and without modifying the user's consent file.

    Only its model converter reports usage, starting when `openvino` imports it. That import is
    optional, and a None in `sys.modules` makes it fail; the runtime has its own ONNX reader.
    """
    converter = "openvino.tools.ovc"
    if "openvino" in sys.modules:
        return sys.modules["openvino"]
    sys.modules[converter] = None  # type: ignore[assignment]
    try:
        return import_optional("openvino", "openvino")
    finally:
        del sys.modules[converter]


def has_fast_bf16() -> bool:
    return "BF16" in import_openvino().Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


class OpenVinoSession:
    """An `InferenceFunction` that divides the cores among `stream_count` concurrent calls."""

    def __init__(
        self, graph: Graph, output_name: str, options: ModelOptions, stream_count: int
    ) -> None:
        core = import_openvino().Core()
        use_bf16 = options.precision == "bf16"
        if use_bf16 and not has_fast_bf16():
            raise InputError("This CPU has no bf16 instructions. Use float32 or search_on='int8'.")
        config = {
            # By default OpenVINO selects bf16 or float16 if the CPU supports them.
            "INFERENCE_PRECISION_HINT": "bf16" if use_bf16 else "f32",
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
            "NUM_STREAMS": stream_count,
            "INFERENCE_NUM_THREADS": options.core_count,
            "ENABLE_CPU_PINNING": False,
            "ENABLE_HYPER_THREADING": True,
        }
        try:
            self._compiled_model = core.compile_model(core.read_model(graph), "CPU", config)
            self._output = self._compiled_model.output(output_name)
        except RuntimeError as error:
            raise InputError(
                f"OpenVINO cannot compile this model; set runtime='onnx'. {error}"
            ) from error
        self._thread_local = threading.local()
        # OpenVINO can deadlock if two threads make the first dtype lookup concurrently.
        self._compiled_model.input(0).element_type.to_dtype()

    def __call__(self, inputs: NDArray[Any]) -> Any:
        if not hasattr(self._thread_local, "request"):
            self._thread_local.request = self._compiled_model.create_infer_request()
        return self._thread_local.request.infer([inputs], share_inputs=True)[self._output]
