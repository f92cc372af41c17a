"""Conversations for the rendering tests. Each text holds a word of its own, such as `W_ask`."""

import json
import re

from ovserve.types import Message, Rendering, Request, Tool, ToolCall

WEATHER = Tool(
    "W_weather",
    "W_described: looks up the weather",
    {
        "type": "object",
        "properties": {
            "city": {"type": "string", "description": "Where, as in Kraków"},
            "days": {"type": "integer", "description": "How far ahead"},
        },
        "required": ["city"],
    },
)
CLOCK = Tool("W_clock")
OSLO = ToolCall("a1b2c3d4e", "W_weather", '{"city": "W_oslo", "days": 2}')
ROME = ToolCall("f5g6h7i8j", "W_weather", '{"city": "W_rome"}')

HARMONY_MARKERS = {
    "<|return|>": 200002,
    "<|constrain|>": 200003,
    "<|channel|>": 200005,
    "<|start|>": 200006,
    "<|end|>": 200007,
    "<|message|>": 200008,
    "<|call|>": 200012,
}
INKLING_MARKERS = {
    "<|message_user|>": 200000,
    "<|message_model|>": 200001,
    "<|message_system|>": 200002,
    "<|message_tool|>": 200003,
    "<|content_text|>": 200004,
    "<|content_model_end_sampling|>": 200006,
    "<|content_thinking|>": 200008,
    "<|end_message|>": 200010,
    "<|unused_200024|>": 200024,
    "<|content_invoke_tool_json|>": 200049,
}


def chat(*messages, tools=(), request=None, **rendering):
    return Request(
        call=None,
        messages=messages,
        tools=tools,
        rendering=Rendering(**rendering),
        **request or {},
    )


def system(text):
    return Message("system", text)


def user(text):
    return Message("user", text)


def assistant(text="", *calls, reasoning=""):
    return Message("assistant", text, reasoning, calls)


def result(call, text):
    return Message("tool", text, tool_call_id=call.id)


ASK = user("W_ask: żółć 你好 🦜 <b>&\"'")
LOOP = (ASK, assistant("", OSLO), result(OSLO, "W_rain"))
LONG_ID = ToolCall("call_0123456789abcdef", "W_weather", '{"city": "W_oslo"}')

CONVERSATIONS = {
    "question": chat(ASK),
    "system": chat(system("W_rule"), ASK),
    "history": chat(system("W_rule"), ASK, assistant(" W_answer\n"), user("W_more")),
    "no generation prompt": chat(ASK, assistant("W_answer"), add_generation_prompt=False),
    "prefill": chat(
        ASK, assistant("W_begun "), add_generation_prompt=False, continue_final_message=True
    ),
    "past reasoning": chat(ASK, assistant("W_answer", reasoning="Hmm."), user("W_more")),
    "thinking off": chat(ASK, variables={"enable_thinking": False}),
    "documents": chat(ASK, documents=({"title": "Sky", "text": "W_document is blue"},)),
    "tools": chat(system("W_rule"), ASK, tools=(WEATHER,)),
    "bare tool": chat(ASK, tools=(CLOCK,)),
    "tool loop": chat(*LOOP, tools=(WEATHER,)),
    "second turn": chat(*LOOP, assistant("W_answer"), user("W_more"), tools=(WEATHER,)),
    "reasoned call": chat(
        ASK, assistant("", OSLO, reasoning="Hmm."), result(OSLO, "W_rain"), tools=(WEATHER,)
    ),
    "long call id": chat(ASK, assistant("", LONG_ID), result(LONG_ID, "W_rain"), tools=(WEATHER,)),
    "text and parallel calls": chat(
        ASK,
        assistant("W_preamble", OSLO, ROME),
        result(OSLO, "W_rain"),
        result(ROME, "W_sun"),
        tools=(WEATHER,),
    ),
    "late system": chat(system("W_rule"), ASK, system("W_late"), user("W_more")),
    "developer": chat(Message("developer", "W_rule"), ASK, Message("developer", "W_late"), ASK),
}


def words_of(request):
    return set(re.findall(r"W_[a-z]+", repr(request)))


def as_openai(request, *, parsed_arguments=False):
    """The messages and tools as a reference implementation takes them."""

    def call(each):
        arguments = json.loads(each.arguments) if parsed_arguments else each.arguments
        function = {"name": each.name, "arguments": arguments}
        return {"id": each.id, "type": "function", "function": function}

    def message(each):
        optional = {
            "reasoning_content": each.reasoning,
            "reasoning": each.reasoning,
            "tool_calls": [call(one) for one in each.tool_calls],
            "tool_call_id": each.tool_call_id,
        }
        return {"role": each.role, "content": each.text} | {k: v for k, v in optional.items() if v}

    def tool(each):
        fields = {"name": each.name, "description": each.description, "parameters": each.parameters}
        stated = {key: value for key, value in fields.items() if value is not None}
        return {"type": "function", "function": stated}

    return {
        "messages": [message(each) for each in request.messages],
        "tools": [tool(each) for each in request.tools] or None,
    }
