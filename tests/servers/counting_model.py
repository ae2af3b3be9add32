"""Runs the ONNX file SERVED_MODEL, and appends one byte per image to QUERY_COUNT_FILE."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime


class CountingOnnxModel:
    def __init__(self):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(os.environ["SERVED_MODEL"], options)
        self.input = self._session.get_inputs()[0]

    def __call__(self, batch):
        with open(os.environ["QUERY_COUNT_FILE"], "ab") as counter_file:  # noqa: PTH123
            counter_file.write(b"." * len(batch))
        return self._session.run(None, {self.input.name: batch})[0]

    def predict_named_scores(self, image):
        """Map the names c0, c1, ... to the logits of one PIL image."""
        levels = np.atleast_3d(image.convert("L" if self.input.shape[1] == 1 else "RGB"))
        (logits,) = self(levels.transpose(2, 0, 1)[None].astype(np.float32) / 255)
        return {f"c{index}": float(logit) for index, logit in enumerate(logits)}

    def predict_name(self, image):
        scores = self.predict_named_scores(image)
        return max(scores, key=scores.get)
