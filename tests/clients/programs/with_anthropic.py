from anthropic import Anthropic
from weather import KEY, MODEL, SCHEMA, URL, USER, Forecast, get_weather, report

api = Anthropic(base_url=URL, api_key=KEY, _strict_response_validation=True).messages
common = {"model": MODEL, "extra_body": {"temperature": 0}}
turn = common | {"tools": [{"name": "get_weather", "input_schema": SCHEMA}]}

one_call = {"type": "any", "disable_parallel_tool_use": True}
with api.stream(messages=[USER], tool_choice=one_call, max_tokens=64, **turn) as stream:
    first = stream.get_final_message()
(call,) = first.content
result = {"type": "tool_result", "tool_use_id": call.id, "content": get_weather(**call.input)}
messages = [USER, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]

with api.stream(messages=messages, tool_choice={"type": "none"}, max_tokens=8, **turn) as stream:
    pieces, second = len(list(stream.text_stream)), stream.get_final_message()

forecast = api.parse(messages=messages, output_format=Forecast, max_tokens=64, **common).parsed_output
report(pieces, forecast, [each.usage.input_tokens + each.usage.cache_read_input_tokens for each in (first, second)])
