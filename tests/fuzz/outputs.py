"""What models write, and the templates that describe it. No split may change the answer."""

import json
import re
from contextlib import suppress

from ovserve.chat.formats import select_format
from ovserve.chat.formats.family import families
from ovserve.text.streaming import ChoiceStreamer
from ovserve.types import Job, LoadError, RequestError, Sampling, TokenBatch
from tests.chat.answers import (
    TOOL_FAMILIES,
    TOOLS,
    chat,
    events_of,
    family_format,
    fold,
    model_info,
)
from tests.chat.samples import SAMPLES
from tests.fuzz.damage import damage_json, damage_text, fields_of, split
from tests.fuzz.requests import model
from tests.fuzz.running import Target

FORMATS = {name: family_format(name) for name in TOOL_FAMILIES}
TEMPLATES = {
    family.name: {"start_anchor": "<bot>"} | family.source
    for family in families()
    if family.name in SAMPLES
}
TEMPLATE_FIELDS = fields_of(*TEMPLATES.values(), {"content": "kv-lines"}, {"content": "int"})
ODD_ARGUMENTS = ["1e999", "NaN", "9" * 5000, '"\\ud800"', "[" * 2000, "None", "1j", "b''", "{1}"]


def make_output(rng):
    name = rng.choice(TOOL_FAMILIES)
    sample = SAMPLES[name]
    markup = re.findall(r"<[^<>]+>|\[[A-Z_]+\]", sample.output)
    output = rng.choice([sample.output, sample.calls, sample.calls + sample.output])
    if rng.random() < 0.1:
        output = output.replace("2", rng.choice(ODD_ARGUMENTS))
    else:
        output = damage_text(output, rng, markup)
    return name, split(output, rng), rng.choice(["stop", "length"])


def check_splits(format, pieces, prompt, finish):
    whole = fold(events_of(format, "".join(pieces), None, prompt, finish))
    assert fold(events_of(format, pieces, None, prompt, finish)) == whole
    json.dumps(whole.calls, allow_nan=False, ensure_ascii=False).encode()


def read_output(value):
    name, pieces, finish = value
    check_splits(FORMATS[name], pieces, SAMPLES[name].prompt, finish)


def make_template(rng):
    name = rng.choice([*TEMPLATES])
    template = damage_json(TEMPLATES[name], rng, TEMPLATE_FIELDS)
    return json.dumps(template), split(SAMPLES[name].output, rng)


def read_template(value):
    template, pieces = value
    format = select_format(model_info(), response_template=template)
    check_splits(format, pieces, "", "stop")
    with suppress(RequestError):
        format.grammar(chat(tools=TOOLS, tool_choice="required"), "", guided=False)


def make_tokens(rng):
    """Low ids are single bytes, so characters are often cut or invalid."""
    ids = [*model().tokenizer.encode("żółć 你好 🦜 end")]
    for _ in range(rng.randrange(6)):
        ids.insert(rng.randint(0, len(ids)), rng.randrange(rng.choice([300, 49152])))
    stops = rng.sample(["好", "🦜 e", "łć 他", " ", "end!", "\ufffd"], rng.randrange(3))
    return split(tuple(ids), rng), tuple(stops)


def decoded(batches, stops):
    job = Job(token_ids=(1,), sampling=Sampling())
    streamer = ChoiceStreamer(model().tokenizer, chat(stop=stops), job)
    text = ""
    for tokens, finish in [*((tokens, None) for tokens in batches), ((), "length")]:
        piece = streamer.feed(TokenBatch(0, tokens, finish))
        text += piece.text
        if piece.finish:
            break
    return text.encode(), piece.finish


def read_tokens(value):
    batches, stops = value
    text, finish = decoded(batches, stops)
    assert (text, finish) == decoded([sum(batches, ())], stops)
    assert not any(stop.encode() in text for stop in stops)


TARGETS = [
    Target("response templates", 5, make_template, read_template, LoadError),
    Target("model output", 13, make_output, read_output),
    Target("model tokens", 4, make_tokens, read_tokens),
]
