from functools import reduce
from operator import add

from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from weather import KEY, MODEL, URL, USER, Forecast, get_weather, report

model = ChatOpenAI(model=MODEL, base_url=f"{URL}/v1", api_key=KEY, temperature=0, max_tokens=64)
weather = tool(get_weather)

forced = model.bind_tools([weather], tool_choice="get_weather", parallel_tool_calls=False, strict=True)
first = reduce(add, forced.stream([USER], stream_usage=True))
(call,) = first.tool_calls
messages = [USER, first, weather.invoke(call)]

answering = model.bind_tools([weather], tool_choice="none", strict=True)
chunks = list(answering.stream(messages, max_tokens=8, stream_usage=True))

forecast = model.with_structured_output(Forecast).invoke(messages)
prompt_tokens = [each.usage_metadata["input_tokens"] for each in (first, reduce(add, chunks))]
report(sum(bool(chunk.content) for chunk in chunks), forecast, prompt_tokens)
