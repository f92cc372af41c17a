import pytest

from tests.fuzz.running import Target, run
from tests.fuzz.targets import TARGETS


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
def test_a_damaged_input_is_accepted_or_refused(target):
    tally = run(target, 100)
    assert not tally.findings, "\n".join(tally.findings.values())
    assert tally.accepted >= 5
    assert tally.refused >= 5 or not target.refusal


def test_the_shares_make_a_whole():
    assert sum(target.share for target in TARGETS) == 100


def test_an_undocumented_error_is_a_finding():
    division = Target("division", 100, lambda rng: rng.randrange(2), lambda n: 1 / n, KeyError)
    [finding] = run(division, 20).findings.values()
    assert "ZeroDivisionError" in finding
