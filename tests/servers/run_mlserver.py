"""Runs MLServer without tensor metadata, which is its default."""

import asyncio
import sys

from counting_model import CountingOnnxModel
from mlserver import MLModel, MLServer, ModelSettings, Settings
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse


class Classifier(MLModel):
    async def load(self):
        self._model = CountingOnnxModel()
        return True

    async def predict(self, payload):
        logits = self._model(NumpyCodec.decode_input(payload.inputs[0]))
        output = NumpyCodec.encode_output("logits", logits)
        return InferenceResponse(model_name=self.name, outputs=[output])


async def run_server(port):
    settings = Settings(
        host="127.0.0.1",  # Also the gRPC bind address.
        http_port=port,
        grpc_port=0,
        metrics_endpoint=None,
        parallel_workers=0,
        debug=False,
    )
    await MLServer(settings).start([ModelSettings(name="demo", implementation=Classifier)])


if __name__ == "__main__":
    asyncio.run(run_server(int(sys.argv[1])))
