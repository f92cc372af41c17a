"""Sample answers, and a strategy for whatever a user's node may make of one."""

from hypothesis import strategies as st

from ovserve.types import Finish, Reasoning, Start, Text, Token, Tokens, ToolCall, Usage

START = Start(10, 4)
USAGE = Usage(
    prompt_tokens=10,
    completion_tokens=6,
    cached_tokens=4,
    reasoning_tokens=2,
    accepted_prediction_tokens=3,
)
PLAIN = [START, Text("żółć "), Text("你好\n🦜"), Finish("stop"), USAGE]
CUT = [START, Text("Once"), Finish("length"), USAGE]
CALLING = [
    START,
    Reasoning("Two "),
    Reasoning("cities."),
    Text("Looking."),
    ToolCall("call1", "weather", '{"city": "Oslo"}'),
    ToolCall("call2", "weather", '{"city": "Łódź"}'),
    Finish("tool_calls"),
    USAGE,
]


def any_events(choices=1):
    """Events in any order, with any of them missing or repeated."""
    choice = st.integers(0, choices - 1)
    text = st.text(st.characters(codec="utf-8"), max_size=4)
    token = st.builds(Token, st.integers(0, 9), st.binary(max_size=3), st.floats(max_value=0))
    call_id = st.uuids().map(str)
    return st.lists(
        st.one_of(
            st.builds(Text, text, choice),
            st.builds(Reasoning, text, choice),
            st.builds(ToolCall, call_id, st.just("weather"), st.just('{"city": "é"}'), choice),
            st.builds(Tokens, st.tuples(token), choice),
            st.builds(Finish, st.sampled_from(["stop", "length", "tool_calls"]), choice),
            st.sampled_from([START, USAGE]),
        ),
        max_size=12,
    )


def text_of(events, kind=Text, choice=0):
    return "".join(e.text for e in events if isinstance(e, kind) and e.choice == choice)


def calls_of(events, choice=0):
    return [
        (event.id, event.name, event.arguments)
        for event in events
        if isinstance(event, ToolCall) and event.choice == choice
    ]
