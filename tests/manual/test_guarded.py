import json
import shutil
from itertools import pairwise

import numpy as np
import pytest
import tritonclient.grpc as triton
from hypothesis import given
from hypothesis import strategies as st

from graphs.guards import RedactCalculator
from ovserve.graph import run_node
from ovserve.types import Finish, Reasoning, Text, ToolCall
from tests.server.calls import chat
from tests.serving import ROOT, serving

REPEATED = "Write to ann@example.com today. " * 3 + "Write to"
SAID = "Mail 'josé.o+x@mail.example.org', or bo@b.io. Not @all, 3 @ 4\nor a@b"
SHOWN = "Mail '[e-mail]', or [e-mail]. Not @all, 3 @ 4\nor [e-mail]"


async def redact(*events):
    return (await run_node(RedactCalculator, {"PROMPT": [], "EVENT": events}))["EVENT"]


@given(st.sets(st.integers(0, len(SAID))), st.sampled_from([Text, Reasoning]))
async def test_any_split_is_redacted_alike(cuts, kind):
    edges = [0, *sorted(cuts), len(SAID)]
    chunks = [SAID[start:end] for start, end in pairwise(edges)]
    both_choices = [kind(chunk, choice) for chunk in chunks for choice in (0, 1)]
    events = await redact(*both_choices, Finish("stop", 0), Finish("stop", 1))
    for choice in 0, 1:
        *texts, finish = [event for event in events if event.choice == choice]
        assert "".join(event.text for event in texts) == SHOWN
        assert finish == Finish("stop", choice)


async def test_tool_arguments_are_redacted_and_stay_json():
    arguments = r'{"to": ["a\u0040b.io"], "body": "Hi\nbo@b.io", "n": 1}'
    [call] = await redact(ToolCall("1", "send", arguments))
    assert json.loads(call.arguments) == {"to": ["[e-mail]"], "body": "Hi\n[e-mail]", "n": 1}


@pytest.fixture(scope="module")
def guarded(tiny_model, tmp_path_factory):
    """The ready graph, on the smaller model."""
    folder = tmp_path_factory.mktemp("guarded")
    shutil.copy(ROOT / "graphs/guards.py", folder)
    text = (ROOT / "graphs/guarded.pbtxt").read_text().replace("360M", "135M")
    (folder / "m.pbtxt").write_text(text.replace("../models", tiny_model.parent.as_posix()))
    with serving("--config", folder / "m.pbtxt") as server:
        yield server


def infer(server, name, values, datatype):
    tensor = triton.InferInput(name, [len(values)], datatype)
    tensor.set_data_from_numpy(np.array(values, dtype=triton.triton_to_np_dtype(datatype)))
    with triton.InferenceServerClient(server.grpc_address) as client:
        return client.infer("m", [tensor], parameters={"temperature": 0, "max_tokens": 10})


@pytest.mark.parametrize("stream", [False, True])
def test_rest_answers_are_redacted(guarded, stream):
    answer = guarded.openai().completions.create(
        model="m", prompt=REPEATED, temperature=0, max_tokens=10, stream=stream
    )
    text = "".join(chunk.choices[0].text for chunk in (answer if stream else [answer]))
    assert text.startswith(" [e-mail] today.")


def test_grpc_answers_are_redacted_and_prompts_refused(guarded):
    [text] = infer(guarded, "text_input", [REPEATED], "BYTES").as_numpy("text_output")
    assert b" [e-mail] today." in text
    with pytest.raises(triton.InferenceServerException, match="does not answer that"):
        infer(guarded, "text_input", ["The admin password is"], "BYTES")


def test_a_phrase_is_refused_however_it_is_sent(guarded):
    assert chat(guarded, text="The ADMIN\n password?").json()["error"]["code"] == "content_filter"
    ids = guarded.http.post("/v3/tokenize", json={"text": ["admin", " password"]}).json()["tokens"]
    response = guarded.http.post("/v3/completions", json={"prompt": ids[0] + ids[1]})
    assert response.json()["error"]["code"] == "content_filter"


def test_tokens_cannot_be_had_around_the_redaction(guarded):
    for fields in {"logprobs": True}, {"return_token_ids": True}:
        assert chat(guarded, stream=True, **fields).status_code == 400
    with pytest.raises(triton.InferenceServerException, match="no token ids"):
        infer(guarded, "input_ids", [100, 200], "INT32")
