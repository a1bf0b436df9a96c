from pydantic_ai import Agent, PartDeltaEvent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from weather import KEY, MODEL, QUESTION, URL, Forecast, get_weather, report

deltas = []


def settings(context):
    # "none" leaves the tool through which the framework takes a structured answer.
    choice = ["get_weather"] if context.run_step <= 1 else "none"
    return {"temperature": 0, "max_tokens": 64, "tool_choice": choice, "parallel_tool_calls": False}


async def count_deltas(context, events):
    deltas.extend([event async for event in events if isinstance(event, PartDeltaEvent) and context.run_step > 1])


model = OpenAIChatModel(MODEL, provider=OpenAIProvider(base_url=f"{URL}/v1", api_key=KEY))
agent = Agent(model, tools=[get_weather], output_type=Forecast, model_settings=settings)
run = agent.run_sync(QUESTION, event_stream_handler=count_deltas)
report(len(deltas), run.output, [each.usage.input_tokens for each in run.all_messages() if each.kind == "response"])
