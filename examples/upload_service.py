"""A FastAPI service that decodes TFRecord uploads, plain or compressed, as they stream in.

pip install fastapi uvicorn
uvicorn examples.upload_service:app
curl --data-binary @train.tfrecord.gz http://127.0.0.1:8000/labels
"""

from collections import Counter

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse

import streamrec as sr

FEATURES = {"label": sr.Fixed("int64")}
# An upload is not trusted: bound what it may inflate to, its largest record, and what it may hold.
LIMITS = {"max_bytes": 1 << 30, "max_record_size": 16 << 20, "memory_limit": 8 << 20}

app = FastAPI()


@app.post("/labels")
async def count_labels(request: Request) -> dict[str, object]:
    labels: Counter[int] = Counter()
    async with sr.read_batches(request.stream(), FEATURES, **LIMITS) as batches:
        async for batch in batches:
            labels.update(batch["label"].tolist())
    return {"records": batches.stats.records, "labels": labels}


@app.exception_handler(sr.Error)
async def refuse(request: Request, error: sr.Error) -> JSONResponse:
    status = 413 if isinstance(error, sr.LimitError) else 422
    return JSONResponse({"error": error.reason, "record": error.index, "offset": error.offset}, status)
