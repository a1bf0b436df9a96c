from openai import OpenAI
from weather import FUNCTION, KEY, MODEL, URL, USER, Forecast, get_weather, report

chat = OpenAI(base_url=f"{URL}/v1", api_key=KEY, _strict_response_validation=True).chat.completions
common = {"model": MODEL, "temperature": 0, "max_completion_tokens": 64}
turn = common | {"tools": [{"type": "function", "function": FUNCTION}], "stream_options": {"include_usage": True}}

with chat.stream(messages=[USER], tool_choice="required", parallel_tool_calls=False, **turn) as stream:
    first = stream.get_final_completion()
(call,) = first.choices[0].message.tool_calls
result = {"role": "tool", "tool_call_id": call.id, "content": get_weather(**call.function.parsed_arguments)}
messages = [USER, first.choices[0].message, result]

*chunks, last = chat.create(messages=messages, tool_choice="none", stream=True, **turn | {"max_completion_tokens": 8})
pieces = sum(bool(chunk.choices[0].delta.content) for chunk in chunks)

forecast = chat.parse(messages=messages, response_format=Forecast, **common).choices[0].message.parsed
report(pieces, forecast, [first.usage.prompt_tokens, last.usage.prompt_tokens])
