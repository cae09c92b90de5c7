"""Puts a new head on MiniLM and trains it to sort support messages.

pip install httpx huggingface_hub "tokenizers>=1"
python examples/minilm_head.py http://127.0.0.1:8000
"""

import sys
from pathlib import Path

import httpx
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

SOURCE = "Xenova/all-MiniLM-L6-v2"
# Made up for this example, and model-labelled.
MESSAGES = {
    "billing": [
        "I was charged twice this month",
        "Please send me a copy of the invoice",
        "My card payment was declined",
        "When will my refund be paid?",
    ],
    "delivery": [
        "My parcel has not arrived",
        "The courier left the box at the wrong house",
        "Where is the tracking number?",
        "Can you ship the order sooner?",
    ],
    "login": [
        "I forgot my password",
        "My account is locked",
        "The sign-in code never works",
        "How do I change my username?",
    ],
}
UNSEEN = ["Why is my bill so high?", "The package is a week late", "I cannot log on any more"]
HEAD = """
mask = cast(attention_mask, "float32")[:, :, None]
logits = dense(sum(last_hidden_state * mask, 1) / sum(mask, 1), head_w, head_b)
probabilities = softmax(logits)
"""

server = httpx.Client(base_url=f"{sys.argv[1]}/v1/models", timeout=120, trust_env=False)
tokenizer = Tokenizer.from_file(hf_hub_download(SOURCE, "tokenizer.json")).compile()


def call(method, path, **request):
    reply = server.request(method, path, **request)
    if reply.is_error:
        sys.exit(reply.json()["detail"])
    return reply.json()


def encoded(texts, length=16):
    ids = [(one.ids + [0] * length)[:length] for one in tokenizer.encode_batch(texts)]
    return {
        "input_ids": ids,
        "attention_mask": [[int(token > 0) for token in row] for row in ids],
        "token_type_ids": [[0] * length for _ in ids],
    }


call("PUT", "minilm/onnx", content=Path(hf_hub_download(SOURCE, "onnx/model.onnx")).read_bytes())
parameters = {
    "head_w": {"shape": [384, len(MESSAGES)], "init": "zeros"},
    "head_b": {"shape": [len(MESSAGES)], "init": "zeros"},
}
call("PUT", "topics", json={"from": "minilm", "program": HEAD, "parameters": parameters})

texts = [text for group in MESSAGES.values() for text in group]
labels = [number for number, group in enumerate(MESSAGES.values()) for _ in group]
training = {
    "data": {**encoded(texts), "topic": labels},
    "loss": "mean(softmax_cross_entropy(logits, topic))",
    "trainable": ["head_*"],  # Add "encoder.layer.5.*" to tune the last layer too.
    "optimizer": {"type": "adam", "learning_rate": 0.01},
    "epochs": 20,
}
history = call("POST", "topics/train", json=training)["history"]
print(f"The loss fell from {history[0]['loss']:.3f} to {history[-1]['loss']:.3f}.")

question = {"inputs": encoded(UNSEEN), "program": "best = argmax(probabilities, 1)"}
best = call("POST", "topics/predict", json=question)["outputs"]["best"]["data"]
for text, number in zip(UNSEEN, best, strict=True):
    print(f"{list(MESSAGES)[number]:9} {text}")
