"""Export a PyTorch module to ONNX and validate the export's outputs."""

from pathlib import Path

import numpy as np
import torch

from pinprick.imports import import_optional
from pinprick.models.library_output import suppress_library_output
from pinprick.models.onnx.sessions import open_session
from pinprick.models.pytorch.network import (
    Network,
    PreprocessedModule,
    use_device,
    use_evaluation_mode,
    use_full_precision,
)

_RELATIVE_TOLERANCE = 1e-4
"""Relative to the largest output. The error of reordered float32 sums is far smaller."""


class ExportError(Exception):
    """The export failed, or its outputs differ from the module's."""


def export_network(network: Network, path: Path) -> None:
    """Write a graph that includes the preprocessing and takes float32 (n, C, H, W) in [0, 1]."""
    import_optional("onnxscript", "torch")
    size = network.input_size
    shape = (3, size.channels or 3, size.height or 224, size.width or 224)
    amplitudes = np.array([0.3, 0.6, 1], np.float32).reshape(-1, 1, 1, 1)
    test_images = np.random.default_rng(0).random(shape, np.float32) * amplitudes
    wrapper = PreprocessedModule(network)
    try:
        with (
            use_evaluation_mode(network.module),
            use_device(network.module, torch.device("cpu")),
            torch.no_grad(),
            suppress_library_output(),
        ):
            with use_full_precision():
                expected = wrapper(torch.tensor(test_images)).numpy()
            # Tracing and validation use different batch sizes, to detect a hard-coded one.
            program = torch.onnx.export(
                wrapper,
                (torch.tensor(test_images[:2]),),
                input_names=["images"],
                output_names=["scores"],
                dynamic_shapes=({0: torch.export.Dim.DYNAMIC},),
                dynamo=True,
                verbose=False,
            )
            program.save(path)
        session = open_session(path)
        actual = session.run(None, {"images": test_images})[0]
        actual_single = session.run(None, {"images": test_images[:1]})[0]
        max_error = max(np.abs(actual - expected).max(), np.abs(actual_single - expected[:1]).max())
    except (OSError, MemoryError):
        raise  # A resource failure must not be cached as a property of the model.
    except Exception as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ExportError(f"its export to ONNX failed ({reason}).") from error
    if not max_error <= _RELATIVE_TOLERANCE * np.abs(expected).max():
        raise ExportError(f"its ONNX outputs differ from PyTorch's by up to {max_error:.2g}.")
