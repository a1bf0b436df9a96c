"""Time the first token of two questions about an image over HTTP, beside Transformers' time for the first.

python -m benchmarks.images [--model ID] [--dtype auto] [--rounds 5]

Each round has a picture of its own. Transformers runs in this process, in float32 and in bfloat16, and the quicker
counts. Both sides start from the JPEG file. A first round warms both up, and is not timed.
"""

import argparse
import base64
import io
import json
import time
from collections import defaultdict
from statistics import median
from typing import Any

import httpx
import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from clusterctl import Cluster

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTIONS = "Describe this picture.", "What colour is the circle?"
SIZE = 1280, 960
TARGET_SECOND, TARGET_FIRST = 0.1, 1.0


def picture(number: int) -> bytes:
    """Return a JPEG file of a red circle and a blue square, which the number moves."""
    image = Image.new("RGB", SIZE, "white")
    draw = ImageDraw.Draw(image)
    draw.ellipse((100 + 10 * number, 250, 550 + 10 * number, 700), "red")
    draw.rectangle((750, 250 + 10 * number, 1150, 650 + 10 * number), "blue")
    image.save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def our_first_token_s(http: httpx.Client, model: str, file: bytes, question: str) -> float:
    start_s = time.perf_counter()
    image = {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{base64.b64encode(file).decode()}"}}
    messages = [{"role": "user", "content": [image, {"type": "text", "text": question}]}]
    body = {"model": model, "messages": messages, "max_tokens": 8, "temperature": 0, "stream": True}
    times_s = []
    with http.stream("POST", "/v1/chat/completions", json=body) as response:
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data: {") and json.loads(line[6:])["choices"][0]["delta"].get("content"):
                times_s.append(time.perf_counter() - start_s)
    return times_s[0]


def their_first_token_s(processor: Any, model: Any, file: bytes) -> float:
    start_s = time.perf_counter()
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTIONS[0]}]}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=text, images=[Image.open(io.BytesIO(file))], return_tensors="pt").to(model.dtype)
    model.generate(**inputs, max_new_tokens=1, do_sample=False)
    return time.perf_counter() - start_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--dtype", default="auto", help="ours")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    processor = AutoProcessor.from_pretrained(args.model)
    dtypes = torch.float32, torch.bfloat16
    theirs = {dtype: AutoModelForImageTextToText.from_pretrained(args.model, dtype=dtype).eval() for dtype in dtypes}
    times_s: dict[object, list[float]] = defaultdict(list)
    with (
        Cluster(args.model, device="cpu", dtype=args.dtype, grpc_port=0, http_port=0, dashboard_port=0) as cluster,
        httpx.Client(base_url=cluster.http_url, timeout=600) as http,
    ):
        for number in range(1 + args.rounds):
            file = picture(number)
            for question in QUESTIONS:
                times_s[question].append(our_first_token_s(http, args.model, file, question))
            for dtype, model in theirs.items():
                times_s[dtype].append(their_first_token_s(processor, model, file))
    first, second, *others = (median(times_s[each][1:]) for each in (*QUESTIONS, *dtypes))
    print(f"Transformers: {others[0]:.2f} s in float32, {others[1]:.2f} s in bfloat16")
    print(f"first question: {first:.2f} s, {first / min(others):.2f} x the quicker (target: at most {TARGET_FIRST})")
    print(f"second question: {second:.3f} s, {second / first:.3f} x the first (target: at most {TARGET_SECOND})")


if __name__ == "__main__":
    main()
