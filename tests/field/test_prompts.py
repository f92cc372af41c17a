"""Conversations as agents really send them, on templates as models really ship them."""

import pytest

from tests.field.chats import PARAMETERS, Said, both_ways, saying, user


def rendered(server, model, messages):
    body = {"model": model, "messages": messages}
    response = server.http.post("/v1/chat/completions/render", json=body)
    assert response.status_code == 200, response.text
    return response.json()["prompt"]


def test_nulls_in_a_tool_and_in_a_past_call_mean_absent(field):
    function = {"name": "weather", "description": None, "parameters": PARAMETERS, "strict": None}
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    messages = [
        *saying(field, "Rain."),
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "wet"},
    ]
    tools = [{"type": "function", "function": function}]
    assert both_ways(field, "parrot", messages, tools=tools) == Said("Rain.")


@pytest.mark.parametrize("role", ["system", "developer"])
def test_a_template_that_refuses_a_late_instruction_still_gets_it(field, role):
    messages = [
        {"role": role, "content": "First rule."},
        *user("Hello"),
        {"role": role, "content": "Second rule."},
        *saying(field, "Yes."),
    ]
    prompt = rendered(field, "strict", messages)
    assert [prompt.count(message["content"]) for message in messages] == [1] * 4
    assert both_ways(field, "strict", messages) == Said("Yes.")


@pytest.mark.parametrize(
    ("model", "ending"), [("parrot", "assistant"), ("strict", "strict:"), ("thinker", "<think>")]
)
def test_a_template_is_found_in_each_usual_file(field, model, ending):
    prompt = rendered(field, model, user("Hello"))
    assert prompt.startswith("<|im_start|>user\nHello")
    assert prompt.rstrip().endswith(ending)


def test_a_model_without_a_template_gets_plain_turns_and_a_warning(field):
    assert rendered(field, "bare", user("Hello")).endswith("User: Hello\n\nAssistant:")
    assert both_ways(field, "bare", saying(field, "Hi.\n\nUser: Bye.")) == Said("Hi.")
    [warning] = [line for line in field.log.splitlines() if "no chat template" in line]
    assert "WARNING" in warning
