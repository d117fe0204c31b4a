"""A stand-in for TensorFlow Serving's two ports, which runs the SavedModels under a folder."""

import contextlib
import http.server
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import tensorflow as tf
from tensorflow_serving.apis import predict_pb2, prediction_log_pb2, prediction_service_pb2_grpc


class Models(prediction_service_pb2_grpc.PredictionServiceServicer):
    def __init__(self, folder):
        self.folder = folder

    def load(self, name):
        return tf.saved_model.load(self.folder / name / "1")

    def Predict(self, request, context=None):
        model = self.load(request.model_spec.name)
        inputs = {key: tf.constant(tf.make_ndarray(x)) for key, x in request.inputs.items()}
        outputs = model.signatures[request.model_spec.signature_name](**inputs)
        protos = {key: tf.make_tensor_proto(x) for key, x in outputs.items()}
        return predict_pb2.PredictResponse(outputs=protos)

    def rest(self, path, body):
        model = self.load(re.fullmatch(r"/v1/models/(\w+):predict", path)[1])
        signature = model.signatures[body["signature_name"]]
        inputs = {
            key: tf.constant([instance[key] for instance in body["instances"]], spec.dtype)
            for key, spec in signature.structured_input_signature[1].items()
        }
        [output] = signature(**inputs).values()
        return {"predictions": output.numpy().tolist()}

    def warm_up(self, name):
        """The replies to the model's warm-up requests."""
        path = self.folder / name / "1" / "assets.extra" / "tf_serving_warmup_requests"
        records = tf.data.TFRecordDataset(str(path)).as_numpy_iterator()
        logs = map(prediction_log_pb2.PredictionLog.FromString, records)
        return [self.Predict(log.predict_log.request) for log in logs]


@contextlib.contextmanager
def serving(models):
    """Gives the addresses for gRPC and for REST, on free ports of this machine."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            reply = json.dumps(models.rest(self.path, body)).encode()
            self.send_response(200)
            self.end_headers()
            self.wfile.write(reply)

    with ThreadPoolExecutor(1) as pool, http.server.HTTPServer(("127.0.0.1", 0), Handler) as rest:
        server = grpc.server(pool)
        prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(models, server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        threading.Thread(target=rest.serve_forever).start()
        try:
            yield f"127.0.0.1:{port}", f"127.0.0.1:{rest.server_port}"
        finally:
            rest.shutdown()
            server.stop(None).wait()
