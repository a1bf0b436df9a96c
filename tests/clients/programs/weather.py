"""The programs share this task. Importing it ends the process at any attempt to reach beyond loopback.

A model of 135M parameters needs its call forced. Every schema has few values, so each answer ends soon on any host.
"""

import json
import os
import sys
from typing import Literal

from pydantic import BaseModel

URL, MODEL, KEY = os.environ["CLUSTER_URL"], os.environ["MODEL"], "unused"
QUESTION = "What is the weather in Paris?"
USER = {"role": "user", "content": QUESTION}
City = Literal["Paris", "Oslo"]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Paris", "Oslo"]}},
    "required": ["city"],
    "additionalProperties": False,
}
FUNCTION = {"name": "get_weather", "description": "Get the weather in a city.", "parameters": SCHEMA, "strict": True}
_cities = []


class Forecast(BaseModel):
    sky: Literal["sunny", "rainy"]


def get_weather(city: City) -> str:
    """Get the weather in a city."""
    _cities.append(city)
    return "It is sunny."


def report(pieces, forecast, prompt_tokens):
    """Prints the tool's calls, the count of the second turn's deltas, the structured answer and each turn's length."""
    assert isinstance(forecast, Forecast), forecast
    fields = {"cities": _cities, "pieces": pieces, "forecast": forecast.model_dump(), "prompt_tokens": prompt_tokens}
    print(json.dumps(fields))


def _stay_on_loopback(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in ("127.0.0.1", b"127.0.0.1"):
        print(f"a client tried to reach {host!r}", file=sys.stderr, flush=True)
        os._exit(1)  # A client would catch an exception.


sys.addaudithook(_stay_on_loopback)
