from openai import OpenAI
from weather import FUNCTION, KEY, MODEL, QUESTION, URL, Forecast, get_weather, report

responses = OpenAI(base_url=f"{URL}/v1", api_key=KEY, _strict_response_validation=True).responses
common = {"model": MODEL, "temperature": 0, "max_output_tokens": 64}
turn = common | {"tools": [{"type": "function", **FUNCTION}]}

with responses.stream(input=QUESTION, tool_choice="required", parallel_tool_calls=False, **turn) as stream:
    first = stream.get_final_response()
(call,) = first.output
result = {"type": "function_call_output", "call_id": call.call_id, "output": get_weather(**call.parsed_arguments)}
sequel = {"input": [result], "previous_response_id": first.id}

*events, last = responses.create(tool_choice="none", stream=True, **sequel, **turn | {"max_output_tokens": 16})
pieces = sum(event.type == "response.output_text.delta" for event in events)

forecast = responses.parse(text_format=Forecast, **sequel, **common).output_parsed
report(pieces, forecast, [first.usage.input_tokens, last.response.usage.input_tokens])
