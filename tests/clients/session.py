"""A user's program on the generated Python client. It prints what it saw, as JSON."""

import io
import json
import sys

from gradwire_client import AuthenticatedClient
from gradwire_client.api.compute import compute
from gradwire_client.api.datasets import put_dataset
from gradwire_client.api.models import predict, put_table, train
from gradwire_client.models import (
    ComputeRequest,
    ComputeRequestInputs,
    Optimizer,
    PredictRequest,
    PredictRequestRecordsItem,
    TableRequest,
    Tensor,
    TrainRequest,
)
from gradwire_client.types import File

url, key, table = sys.argv[1:]
client = AuthenticatedClient(url, key)
inputs = ComputeRequestInputs()
inputs["x"] = Tensor(shape=[3], data=[4, 0.25, "NaN"])

roots = compute.sync(client=client, body=ComputeRequest("sqrt(x)", inputs=inputs, wrt=["x"]))
error = compute.sync(client=client, body=ComputeRequest("sqrt(y)", inputs=inputs))
put_dataset.sync("python", client=client, body=File(io.BytesIO(table.encode())))
put_table.sync("python", client=client, body=TableRequest(dataset="python", target="size"))
options = TrainRequest(dataset="python", epochs=50, optimizer=Optimizer(learning_rate=0.01))
trained = train.sync("python", client=client, body=options)
records = [PredictRequestRecordsItem.from_dict({"x": x}) for x in (1, 9)]
answer = predict.sync("python", client=client, body=PredictRequest(records=records))

seen = {
    "gradient": roots.gradients["x"].data,
    "error": [error.status, error.line],
    "version": trained.version,
    "values": [one.value for one in answer.predictions],
}
print(json.dumps(seen))
