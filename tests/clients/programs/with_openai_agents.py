import asyncio

from agents import Agent, AgentHooks, ModelSettings, OpenAIResponsesModel, Runner, function_tool
from openai import AsyncOpenAI
from weather import KEY, MODEL, QUESTION, URL, Forecast, get_weather, report


class AnswerAfterOneCall(AgentHooks):
    async def on_tool_end(self, context, agent, tool, result):
        agent.model_settings.tool_choice = "none"


async def main():
    client = AsyncOpenAI(base_url=f"{URL}/v1", api_key=KEY, _strict_response_validation=True)
    agent = Agent(
        name="Forecaster",
        model=OpenAIResponsesModel(MODEL, client),
        model_settings=ModelSettings(temperature=0, max_tokens=64, tool_choice="required", parallel_tool_calls=False),
        tools=[function_tool(get_weather)],
        output_type=Forecast,
        hooks=AnswerAfterOneCall(),
        reset_tool_choice=False,
    )
    run = Runner.run_streamed(agent, QUESTION, max_turns=2)
    kinds = [event.data.type async for event in run.stream_events() if event.type == "raw_response_event"]
    prompt_tokens = [response.usage.input_tokens for response in run.raw_responses]
    report(kinds.count("response.output_text.delta"), run.final_output, prompt_tokens)


asyncio.run(main())
