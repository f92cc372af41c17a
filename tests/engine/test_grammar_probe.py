import openvino_genai as genai
import psutil
import pytest

from ovserve.engine.preflight.grammar_probe import GrammarProbe
from ovserve.types import RequestError, Status
from tests.engine.backends import PERSON, grammar_of, tiny, tokenizer

VOCAB_SIZE = 49152


def tag(**form):
    return grammar_of(**form).structural_tag


@pytest.fixture(scope="module")
def probe():
    probe = GrammarProbe(
        tiny(), VOCAB_SIZE, genai.Tokenizer(tiny()), cpu_seconds=2, memory_bytes=200 << 20
    )
    yield probe
    probe.close()


def trial_processes():
    children = psutil.Process().children()
    alive = [child for child in children if child.status() != psutil.STATUS_ZOMBIE]
    return {child for child in alive if "ovserve.engine.preflight.grammar_trial" in child.cmdline()}


@pytest.mark.parametrize(
    "structural_tag",
    [
        tag(type="json_schema", json_schema=PERSON),
        tag(type="regex", pattern="[a-zżółć ]+"),
        tag(type="grammar", grammar='root ::= "(" root ")" | "x"'),
    ],
)
def test_a_good_grammar_passes_and_is_remembered(probe, structural_tag):
    assert probe.fault(structural_tag).result() is None
    assert probe.fault(structural_tag).done()


@pytest.mark.parametrize(
    ("structural_tag", "reason"),
    [
        ("{", "JSON"),
        ("\ud800", "Unicode"),
        (tag(type="regex", pattern="(a"), "parenthesis is not closed"),
        (tag(type="json_schema", json_schema={"type": "nope"}), 'Unsupported type "nope"'),
        (tag(type="grammar", grammar='root ::= "a" rest\nrest ::= rest'), "no text can go on"),
        (tag(type="json_schema", json_schema={"type": "string", "maxLength": 500}), "needs over"),
        (tag(type="grammar", grammar="root ::= x\nx ::= x x | [a-z ]"), "needs over"),
    ],
    ids=["not JSON", "surrogate", "regex", "schema", "dead end", "slow", "ambiguous"],
)
def test_a_bad_grammar_gets_a_reason_without_a_path(probe, structural_tag, reason):
    fault = probe.fault(structural_tag).result()
    assert reason in fault
    assert "/" not in fault


def test_a_crash_refuses_that_grammar_only():
    others = trial_processes()
    own = GrammarProbe(tiny(), VOCAB_SIZE, tokenizer(), cpu_seconds=60)
    assert own.fault(tag(type="regex", pattern="a")).result() is None
    (process,) = trial_processes() - others
    spent = process.cpu_times().user
    slow = own.fault(tag(type="json_schema", json_schema={"type": "string", "maxLength": 900}))
    while process.cpu_times().user < spent + 0.1:
        assert not slow.done()
    process.kill()
    assert "crashes" in slow.result()
    assert own.fault(tag(type="regex", pattern="b")).result() is None
    own.close()
    assert trial_processes() == others


def test_a_probe_that_cannot_start_does_not_blame_the_grammar(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.executable", str(tmp_path / "missing"))
    broken = GrammarProbe(tiny(), VOCAB_SIZE, tokenizer())
    with pytest.raises(RequestError) as refusal:
        broken.fault(tag(type="regex", pattern="a")).result()
    assert refusal.value.status is Status.UNAVAILABLE
    broken.close()
