"""Runs KServe's REST application with uvicorn, because its launcher binds all interfaces."""

import sys

import uvicorn
from counting_model import CountingOnnxModel
from kserve import InferOutput, InferResponse, Model, ModelRepository, model_server
from kserve.protocol.dataplane import DataPlane
from kserve.protocol.model_repository_extension import ModelRepositoryExtension
from kserve.protocol.rest.server import RESTServer


class Classifier(Model):
    def __init__(self):
        super().__init__("demo")
        self._model = CountingOnnxModel()
        self.ready = True

    def get_input_types(self):
        shape = [-1, *self._model.input.shape[1:]]
        return [{"name": "images", "datatype": "FP32", "shape": shape}]

    def predict(self, payload, headers=None):
        if isinstance(payload, dict):
            return {"predictions": self._model(payload["instances"]).tolist()}
        logits = self._model(payload.get_input_by_name("images").as_numpy())
        output = InferOutput("logits", list(logits.shape), "FP32")
        output.set_data_from_numpy(logits, binary_data=payload.use_binary_outputs)
        return InferResponse(
            "reply",
            self.name,
            [output],
            use_binary_outputs=payload.use_binary_outputs,
            requested_outputs=payload.request_outputs,
        )


if __name__ == "__main__":
    port, repository = int(sys.argv[1]), ModelRepository()
    repository.update(Classifier())
    rest_server = RESTServer(
        model_server.app, DataPlane(repository), ModelRepositoryExtension(repository), port
    )
    rest_server.create_application()
    uvicorn.run(model_server.app, host="127.0.0.1", port=port, log_level="warning")
