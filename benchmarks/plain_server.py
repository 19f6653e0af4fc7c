"""The service's peer: FastAPI and transformers, one request at a time, on the same token ids."""

import sys
import threading
from pathlib import Path

import peers
import uvicorn
from fastapi import FastAPI

from prm.model.checkpoint import Checkpoint
from prm.model.encoder import Encoder

checkpoint = Checkpoint.load(Path(sys.argv[1]))
checkpoint.model.eval().backbone.release()
encoder, turn, app = Encoder(checkpoint.tokenizer, checkpoint.spec.template), threading.Lock(), FastAPI()


@app.post("/v1/score")
def score(body: dict) -> dict:
    with turn:
        traces = [encoder.encode(item["prompt"], item["steps"]) for item in body["items"]]
        rows = peers.score(
            checkpoint.model.backbone.model, checkpoint.model.head.weight, traces, 1, by_length=True
        )
    results = [{"scores": row, "reward": min(row), "first_error": None} for row in rows]
    return {"model_version": "plain", "results": results, "usage": {}}


uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[2]), log_level="error")
