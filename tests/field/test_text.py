"""Characters and chunks, as a client receives them."""

from collections import Counter

from tests.field.chats import Said, both_ways, saying, sdk, tokens, user

WORLD = "żółć 你好 🦜"


def test_characters_that_span_tokens_arrive_whole(field):
    assert len(tokens(field, "🦜")) > 1
    assert both_ways(field, "parrot", saying(field, WORLD)) == Said(WORLD)


def test_the_real_model_copies_such_characters(server):
    fields = {"model": "tiny", "prompt": f"{WORLD}\n" * 4, "temperature": 0, "stop": "\n"}
    fields["max_tokens"] = 30
    complete = sdk(server).completions.create
    assert complete(**fields).choices[0].text == WORLD
    assert "".join(chunk.choices[0].text for chunk in complete(**fields, stream=True)) == WORLD


def test_text_after_a_stray_continuation_byte_is_kept(field):
    messages = saying(field, "One", tokens(field, "🦜")[-1:], " two 🦜")
    assert both_ways(field, "parrot", messages) == Said("One\ufffd two 🦜")


def test_an_answer_may_be_cut_inside_an_emoji(field):
    messages = saying(field, "One", "🦜")
    assert both_ways(field, "parrot", messages, max_tokens=2) == Said("One\ufffd", finish="length")


def test_a_stream_has_one_id_and_names_the_role_once_for_each_choice(server):
    with sdk(server).chat.completions.stream(
        model="tiny", messages=user("Count to ten."), n=2, max_tokens=4, seed=1
    ) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        roles = [choice.message.role for choice in stream.current_completion_snapshot.choices]
    assert len({chunk.id for chunk in chunks}) == 1
    assert roles == ["assistant"] * 2
    seen = Counter()
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        assert choice.delta.role == (None if seen[choice.index] else "assistant")
        seen[choice.index] += 1
    assert min(seen[0], seen[1]) > 1
