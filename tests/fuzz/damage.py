"""Ways to damage a good input a little, so that most of it still gets deep into its parser."""

import copy
import re

from tests.api.fuzzing import ODD_VALUES, places

ODD_WORDS = [
    *("", "0", "-1", "1e999", "4294967296", "9" * 30, "true", "x" * 300, "ż", "🦜", "\0", "\ufeff"),
    *"{}[]()<>:;,.#*+?|^$/\\\"' \t\r\n",
]
ODD_BYTES = [b"", b"\0", b"\xff", b"\x09", b"\x80", b"\xff" * 4, b"\xff" * 8, bytes(8)]


def words(text):
    return re.findall(r"\w+|\s+|.", text, re.DOTALL)


def fields_of(*values):
    """Every key in the values, with what it holds."""
    return [(key, holder[key]) for holder, key in places(list(values))]


def damage_text(text, rng, spare_words=()):
    parts = words(text)
    for _ in range(rng.randint(1, 2)):
        at, length = rng.randint(0, len(parts)), rng.choice([0, 1, 1, 1, 2, 8])
        match rng.randrange(4):
            case 0:
                new = []
            case 1:
                new = parts[at : at + length] * rng.choice([2, 2, 3, 200])
            case 2:
                new = [rng.choice(spare_words or parts or ODD_WORDS)]
            case _:
                new = [rng.choice(ODD_WORDS)]
        parts[at : at + length] = new
    return "".join(parts)


def damage_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 2)):
        at = rng.randint(0, len(data))
        new = rng.choice([rng.choice(ODD_BYTES), rng.randbytes(1), bytes([rng.randrange(14)])])
        data[at : at + (len(new) or rng.choice([1, len(data)]))] = new
    return bytes(data)


def damage_json(value, rng, spare_fields):
    """Drops, adds or replaces a field or two, at any depth."""
    root = [copy.deepcopy(value)]
    for _ in range(rng.randint(1, 2)):
        holder, key = rng.choice([*places(root)])
        other_key, other_value = copy.deepcopy(rng.choice(spare_fields))
        match rng.randrange(6):
            case 0 if holder is not root:
                del holder[key]
            case 1 | 2 if isinstance(holder, dict):
                holder[str(other_key)] = other_value
            case 3:
                holder[key] = other_value
            case 4 if isinstance(holder[key], str):
                holder[key] = damage_text(holder[key], rng)
            case _:
                holder[key] = copy.deepcopy(rng.choice(ODD_VALUES))
    return root[0]


def split(sequence, rng):
    cuts = sorted(rng.randint(0, len(sequence)) for _ in range(rng.randint(1, 12)))
    return [sequence[a:b] for a, b in zip([0, *cuts], [*cuts, len(sequence)], strict=True)]
