"""One conversation in each dialect, through the makers' SDKs and their stream helpers."""

import json
from functools import partial
from typing import NamedTuple

import anthropic


class Turn(NamedTuple):
    text: str
    calls: list
    """Each call's name and arguments."""
    prompt_tokens: int
    completion_tokens: int


class Clients:
    def __init__(self, server, model):
        self.model = model
        self.openai = server.openai()
        self.anthropic = anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0)
        self.chat = partial(self.openai.chat.completions.create, model=model)
        self.complete = partial(self.openai.completions.create, model=model)


class Conversation:
    """Greedy and without thinking. `ask` adds the model's turn, and `answer` the calls' results."""

    def __init__(self, clients, *, stream, system, question, functions):
        self.clients = clients
        self.stream = stream
        self.system = system
        self.functions = functions
        self.history = [{"role": "user", "content": question}]
        self.call_ids = []

    def say(self, text):
        self.history.append({"role": "user", "content": text})


class Chat(Conversation):
    def ask(self, max_tokens, tool_choice="auto"):
        completions = self.clients.openai.chat.completions
        arguments = {
            "model": self.clients.model,
            "messages": [{"role": "system", "content": self.system}, *self.history],
            "tools": [{"type": "function", "function": function} for function in self.functions],
            "tool_choice": tool_choice,
            "parallel_tool_calls": tool_choice != "required",
            "max_completion_tokens": max_tokens,
            "temperature": 0,
            "reasoning_effort": "none",
        }
        if self.stream:
            with completions.stream(**arguments, stream_options={"include_usage": True}) as stream:
                reply = stream.until_done().current_completion_snapshot
        else:
            reply = completions.create(**arguments)
        message, usage = reply.choices[0].message, reply.usage
        self.history.append(message.model_dump())
        calls = message.tool_calls or []
        assert bool(calls) == (reply.choices[0].finish_reason == "tool_calls")
        self.call_ids = [call.id for call in calls]
        made = [(call.function.name, json.loads(call.function.arguments)) for call in calls]
        return Turn(message.content or "", made, usage.prompt_tokens, usage.completion_tokens)

    def answer(self, results):
        self.history += [
            {"role": "tool", "tool_call_id": call_id, "content": result}
            for call_id, result in zip(self.call_ids, results, strict=True)
        ]


class Responses(Conversation):
    def ask(self, max_tokens, tool_choice="auto"):
        responses = self.clients.openai.responses
        arguments = {
            "model": self.clients.model,
            "instructions": self.system,
            "input": self.history,
            "tools": [{"type": "function", **function} for function in self.functions],
            "tool_choice": tool_choice,
            "parallel_tool_calls": tool_choice != "required",
            "max_output_tokens": max_tokens,
            "temperature": 0,
            "reasoning": {"effort": "none"},
        }
        if self.stream:
            with responses.stream(**arguments) as stream:
                reply = list(stream)[-1].response
        else:
            reply = responses.create(**arguments)
        self.history += [item.to_dict(warnings=False) for item in reply.output]
        calls = [item for item in reply.output if item.type == "function_call"]
        self.call_ids = [call.call_id for call in calls]
        made = [(call.name, json.loads(call.arguments)) for call in calls]
        return Turn(reply.output_text, made, reply.usage.input_tokens, reply.usage.output_tokens)

    def answer(self, results):
        self.history += [
            {"type": "function_call_output", "call_id": call_id, "output": result}
            for call_id, result in zip(self.call_ids, results, strict=True)
        ]


class Messages(Conversation):
    def ask(self, max_tokens, tool_choice="auto"):
        messages = self.clients.anthropic.messages
        one_call = {"type": "any", "disable_parallel_tool_use": True}
        arguments = {
            "model": self.clients.model,
            "system": self.system,
            "messages": self.history,
            "tools": [
                {
                    "name": f["name"],
                    "description": f["description"],
                    "input_schema": f["parameters"],
                }
                for f in self.functions
            ],
            "tool_choice": one_call if tool_choice == "required" else {"type": tool_choice},
        }
        counted = messages.count_tokens(**arguments).input_tokens
        arguments |= {"max_tokens": max_tokens, "extra_body": {"temperature": 0}}
        if self.stream:
            with messages.stream(**arguments) as stream:
                reply = stream.get_final_message()
        else:
            reply = messages.create(**arguments)
        assert counted == reply.usage.input_tokens + reply.usage.cache_read_input_tokens
        self.history.append({"role": "assistant", "content": reply.content})
        calls = [block for block in reply.content if block.type == "tool_use"]
        self.call_ids = [call.id for call in calls]
        text = "".join(block.text for block in reply.content if block.type == "text")
        return Turn(text, [(c.name, c.input) for c in calls], counted, reply.usage.output_tokens)

    def answer(self, results):
        blocks = [
            {"type": "tool_result", "tool_use_id": call_id, "content": result}
            for call_id, result in zip(self.call_ids, results, strict=True)
        ]
        self.history.append({"role": "user", "content": blocks})
