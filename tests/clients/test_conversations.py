"""Whole conversations with tools on the real 135M model, in every dialect."""

import pytest

from tests.clients.dialects import Chat, Messages, Responses

WEATHER = {
    "name": "weather",
    "description": "The weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"enum": ["Oslo", "Rome"]}},
        "required": ["city"],
        "additionalProperties": False,
    },
}
QUESTION = "What is the weather in Oslo?"


def start(dialect, clients, stream):
    return dialect(
        clients, stream=stream, system="Be brief.", question=QUESTION, functions=[WEATHER]
    )


def converse(dialect, clients, stream):
    conversation = start(dialect, clients, stream)
    call = conversation.ask(48, "required")
    conversation.answer(["Rain."])
    return call, conversation.ask(6), conversation


@pytest.fixture(scope="module")
def reference(clients):
    return converse(Chat, clients, stream=False)


def test_a_required_call_its_result_and_a_second_question(reference):
    call, answer, conversation = reference
    assert call.calls == [("weather", {"city": "Oslo"})]
    assert answer.prompt_tokens > call.prompt_tokens + len(["weather", "city", "Oslo", "Rain"])
    conversation.say("Thanks.")
    assert conversation.ask(2).prompt_tokens > answer.prompt_tokens


@pytest.mark.parametrize(
    ("dialect", "stream"),
    [(Chat, True), (Responses, False), (Responses, True), (Messages, False), (Messages, True)],
)
def test_every_dialect_gives_the_same_text_and_call(clients, reference, dialect, stream):
    assert converse(dialect, clients, stream)[:2] == reference[:2]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("max_tokens", [1, 9])
def test_a_cut_call_leaves_no_markup(clients, stream, max_tokens):
    turn = start(Chat, clients, stream).ask(max_tokens, "required")
    assert (turn.text, turn.calls, turn.completion_tokens) == ("", [], max_tokens)


@pytest.mark.parametrize("role", ["system", "developer"])
def test_a_late_instruction_reaches_the_prompt(server, role):
    texts = ["First rule.", "Hello", "Second rule.", "Again"]
    messages = [
        {"role": speaker, "content": text}
        for speaker, text in zip([role, "user"] * 2, texts, strict=True)
    ]
    body = {"model": "tiny", "messages": messages}
    prompt = server.http.post("/v1/chat/completions/render", json=body).json()["prompt"]
    assert all(text in prompt for text in texts)


def test_a_namespaced_function_is_usable_beside_web_search(server, clients):
    function = {"type": "function", **WEATHER}
    reply = clients.openai.responses.create(
        model="tiny",
        input=QUESTION,
        tools=[
            {"type": "function", "name": "clock", "parameters": None, "strict": None},
            {"type": "web_search"},
            {"type": "namespace", "name": "maps", "description": "Maps", "tools": [function]},
        ],
        tool_choice={"type": "function", "name": "weather", "namespace": "maps"},
        parallel_tool_calls=False,
        temperature=0,
        max_output_tokens=48,
    )
    assert [(call.namespace, call.name) for call in reply.output] == [("maps", "weather")]
    assert "web_search" in server.log
