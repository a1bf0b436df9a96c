import json

import litellm
from weather import FUNCTION, KEY, MODEL, URL, USER, Forecast, get_weather, report

common = {"model": f"openai/{MODEL}", "api_base": f"{URL}/v1", "api_key": KEY, "temperature": 0}
tools = [{"type": "function", "function": FUNCTION}]
turn = common | {"tools": tools, "stream": True, "stream_options": {"include_usage": True}}

stream = litellm.completion(messages=[USER], tool_choice="required", parallel_tool_calls=False, max_tokens=64, **turn)
first = litellm.stream_chunk_builder(list(stream))
(call,) = first.choices[0].message.tool_calls
result = {"role": "tool", "tool_call_id": call.id, "content": get_weather(**json.loads(call.function.arguments))}
messages = [USER, first.choices[0].message, result]

chunks = list(litellm.completion(messages=messages, tool_choice="none", max_tokens=8, **turn))
pieces = sum(bool(choice.delta.content) for chunk in chunks for choice in chunk.choices)

answer = litellm.completion(messages=messages, response_format=Forecast, max_tokens=64, **common)
forecast = Forecast.model_validate_json(answer.choices[0].message.content)
report(pieces, forecast, [first.usage.prompt_tokens, chunks[-1].usage.prompt_tokens])
