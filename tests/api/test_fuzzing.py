import json

import pytest

from tests.api.fuzzing import BODIES, answer, fuzz


@pytest.mark.parametrize("operation", BODIES)
def test_a_damaged_body_gets_a_reply_or_a_400(operation):
    assert answer(operation, json.dumps(BODIES[operation]).encode())
    assert set(fuzz(operation, 500)) == {200, 400}
