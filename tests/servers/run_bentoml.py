"""Runs a BentoML service's own ASGI application with uvicorn, in one process."""

import sys
from pathlib import Path
from typing import Annotated

import bentoml
import numpy as np
import PIL.Image
import uvicorn
from bentoml.validators import ContentType, DType, Shape
from counting_model import CountingOnnxModel

MODEL = CountingOnnxModel()


@bentoml.service(metrics={"enabled": False}, logging={"access": {"enabled": False}})
class Classifier:
    @bentoml.api
    def classify(self, photo: PIL.Image.Image, top_k: int = 5) -> str:
        return MODEL.predict_name(photo)

    @bentoml.api
    def score_files(
        self, files: list[Annotated[Path, ContentType("image/*")]]
    ) -> list[dict[str, float]]:
        return [MODEL.predict_named_scores(PIL.Image.open(file)) for file in files]

    @bentoml.api
    def score_tensor(
        self, batch: Annotated[np.ndarray, DType("float32"), Shape((-1, *MODEL.input.shape[1:]))]
    ) -> np.ndarray:
        return MODEL(batch)


if __name__ == "__main__":
    uvicorn.run(Classifier.to_asgi(), host="127.0.0.1", port=int(sys.argv[1]), log_level="warning")
