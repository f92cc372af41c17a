"""A model that really thinks and calls tools: `graphs/agent.pbtxt`."""

import json
import os
import subprocess
from pathlib import Path

import pydantic
import pytest

from tests.clients.dialects import Chat, Clients
from tests.oracles.environments import environment

pytestmark = [pytest.mark.large, pytest.mark.timeout(1800)]


def function(name, description, parameter):
    properties = {parameter: {"type": "string"}}
    schema = {"type": "object", "properties": properties, "required": [parameter]}
    return {"name": name, "description": description, "parameters": schema}


FUNCTIONS = [
    function("temperature", "The temperature in a city.", "city"),
    function("local_time", "The time in a city.", "city"),
]
RESULTS = {"temperature": "17 degrees", "local_time": "09:41"}


@pytest.mark.parametrize("stream", [False, True])
def test_a_loop_with_two_tools(agent_server, stream):
    conversation = Chat(
        Clients(agent_server, "agent"),
        stream=stream,
        system="Use the tools, then answer in one sentence.",
        question="What are the temperature and the time in Oslo?",
        functions=FUNCTIONS,
    )
    calls = []
    while (turn := conversation.ask(120)).calls and len(calls) < 4:
        calls += turn.calls
        conversation.answer([RESULTS[name] for name, _ in turn.calls])
    assert dict(calls) == {"temperature": {"city": "Oslo"}, "local_time": {"city": "Oslo"}}
    assert "17" in turn.text
    assert "9:41" in turn.text


class Sum(pydantic.BaseModel):
    total: int


def test_thinking_comes_before_a_schema_bound_answer(agent_server):
    reply = agent_server.openai().chat.completions.parse(
        model="agent",
        # No system message: given one, this model leaves its thought empty.
        messages=[{"role": "user", "content": "What is 2 + 3? Think very briefly."}],
        response_format=Sum,
        temperature=0,
        max_tokens=1000,
    )
    message = reply.choices[0].message
    assert message.parsed == Sum(total=5)
    assert message.reasoning_content.strip()
    assert "think>" not in message.reasoning_content
    assert reply.usage.completion_tokens_details.reasoning_tokens > 0


@pytest.mark.parametrize("framework", ["openai_agents", "langchain"])
def test_a_frameworks_tool_loop(agent_server, framework):
    script = Path(__file__).with_name("frameworks.py")
    output = subprocess.run(
        [environment("agents"), "-P", script, framework, f"{agent_server.url}/v1"],
        env=os.environ | {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false"},
        stdout=subprocess.PIPE,
        check=True,
    ).stdout
    result = json.loads(output)
    assert result["cities"] == ["Oslo"]
    assert "17" in result["answer"]
