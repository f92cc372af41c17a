"""One tool loop in an agent framework. Runs in the `agents` environment: FRAMEWORK BASE_URL."""

import asyncio
import json
import sys

INSTRUCTIONS = "Use the tool, then answer in one sentence."
QUESTION = "What is the temperature in Oslo?"
cities = []


def temperature(city: str) -> str:
    """The temperature in a city."""
    cities.append(city)
    return "17 degrees"


async def openai_agents(base_url):
    """Speaks Responses, streamed."""
    import agents
    import openai

    agents.set_tracing_disabled(True)
    client = openai.AsyncOpenAI(base_url=base_url, api_key="unused")
    agent = agents.Agent(
        name="Forecaster",
        instructions=INSTRUCTIONS,
        model=agents.OpenAIResponsesModel("agent", client),
        model_settings=agents.ModelSettings(
            temperature=0, max_tokens=80, reasoning={"effort": "none"}
        ),
        tools=[agents.function_tool(temperature)],
    )
    run = agents.Runner.run_streamed(agent, QUESTION, max_turns=3)
    async for _ in run.stream_events():
        pass
    return run.final_output


async def langchain(base_url):
    """Speaks chat completions."""
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(
        base_url=base_url,
        api_key="unused",
        model="agent",
        temperature=0,
        max_tokens=80,
        reasoning_effort="none",
    )
    agent = create_agent(model, [temperature], system_prompt=INSTRUCTIONS)
    state = await agent.ainvoke({"messages": [("user", QUESTION)]}, {"recursion_limit": 6})
    return state["messages"][-1].text


if __name__ == "__main__":
    framework, base_url = sys.argv[1:]
    answer = asyncio.run(globals()[framework](base_url))
    print(json.dumps({"cities": cities, "answer": answer}))
