"""Runs MLflow's scoring server, the application that `mlflow models serve` gives to uvicorn."""

import io
import sys

import mlflow.pyfunc
import numpy as np
import pandas as pd
import PIL.Image
import uvicorn
from counting_model import CountingOnnxModel
from fastapi import FastAPI
from mlflow.models import ModelSignature
from mlflow.pyfunc import scoring_server
from mlflow.types import ColSpec, Schema, TensorSpec

MODEL = CountingOnnxModel()
CHANNELS, HEIGHT, WIDTH = MODEL.input.shape[1:]
PREDICT_FUNCTIONS = {
    "default": MODEL,
    "unsigned": lambda batch: MODEL(batch.astype(np.float32)),
    "named": lambda inputs: {
        "logits": MODEL(inputs["pixels"].transpose(0, 3, 1, 2).astype(np.float32) / 255)
    },
    "files": lambda table: pd.DataFrame(
        {"label": [MODEL.predict_name(PIL.Image.open(io.BytesIO(file))) for file in table["photo"]]}
    ),
}
INPUT_SPECS = {
    "default": TensorSpec(np.dtype("float32"), (-1, CHANNELS, HEIGHT, WIDTH)),
    "named": TensorSpec(np.dtype("uint8"), (-1, HEIGHT, WIDTH, CHANNELS), "pixels"),
    "files": ColSpec("binary", "photo"),
}


class Classifier(mlflow.pyfunc.PythonModel):
    def __init__(self, name):
        self.name = name

    def predict(self, context, model_input, params=None):
        return sys.modules["__main__"].PREDICT_FUNCTIONS[self.name](model_input)


def create_application(name):
    signature = ModelSignature(Schema([INPUT_SPECS[name]])) if name in INPUT_SPECS else None
    mlflow.pyfunc.save_model(
        name, python_model=Classifier(name), signature=signature, pip_requirements=[]
    )
    return scoring_server.init(mlflow.pyfunc.load_model(name))


if __name__ == "__main__":
    application = FastAPI()
    for model_name in ("unsigned", "named", "files"):
        application.mount(f"/{model_name}", create_application(model_name))
    application.mount("/", create_application("default"))
    uvicorn.run(application, host="127.0.0.1", port=int(sys.argv[1]), log_level="warning")
