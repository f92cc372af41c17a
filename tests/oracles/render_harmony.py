"""Reads cases as JSON, and prints the ids that openai-harmony gives them."""

import json
import os
import sys
from datetime import date

import openai_harmony as harmony
from openai_harmony import Message, Role

os.environ["TIKTOKEN_ENCODINGS_BASE"] = sys.argv[1]
encoding = harmony.load_harmony_encoding(harmony.HarmonyEncodingName.HARMONY_GPT_OSS)


def opening(case, instructions):
    system = harmony.SystemContent.new().with_conversation_start_date(str(date.today()))
    system = system.with_reasoning_effort(harmony.ReasoningEffort[case["effort"].upper()])
    yield Message.from_role_and_content(Role.SYSTEM, system)
    developer = harmony.DeveloperContent.new()
    if instructions:
        developer = developer.with_instructions(instructions)
    if case["tools"]:
        functions = [{"description": ""} | tool["function"] for tool in case["tools"]]
        developer = developer.with_function_tools([harmony.ToolDescription(**f) for f in functions])
    if instructions or case["tools"]:
        yield Message.from_role_and_content(Role.DEVELOPER, developer)


def said(text, channel):
    return Message.from_role_and_content(Role.ASSISTANT, text).with_channel(channel)


def turns(messages):
    names = {}
    for message in messages:
        text, calls = message["content"], message.get("tool_calls", [])
        if message["role"] == "user":
            yield Message.from_role_and_content(Role.USER, text)
        elif message["role"] == "tool":
            author = harmony.Author.new(Role.TOOL, names[message["tool_call_id"]])
            result = Message.from_author_and_content(author, text)
            yield result.with_channel("commentary").with_recipient("assistant")
        else:
            if "reasoning_content" in message:
                yield said(message["reasoning_content"], "analysis")
            if text or not calls:
                yield said(text, "commentary" if calls else "final")
        for call in calls:
            names[call["id"]] = f"functions.{call['function']['name']}"
            frame = said(call["function"]["arguments"], "commentary")
            yield frame.with_recipient(names[call["id"]]).with_content_type("<|constrain|>json")


def render(case):
    messages = case["messages"]
    instructions = messages.pop(0)["content"] if messages[0]["role"] == "system" else ""
    conversation = harmony.Conversation.from_messages(
        [*opening(case, instructions), *turns(messages)]
    )
    return encoding.render_conversation_for_completion(conversation, Role.ASSISTANT)


json.dump([render(case) for case in json.load(sys.stdin)], sys.stdout)
