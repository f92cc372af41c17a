"""Schemas that the grammars must enforce, each with values that they must let a model write."""


def record(required=True, **properties):
    names = list(properties) if required is True else required
    return {"type": "object", "properties": properties, "required": names}


TEXT, COUNT = {"type": "string"}, {"type": "integer"}
TREE = record(["value"], value=COUNT, children={"type": "array", "items": {"$ref": "#"}})
PETS = {
    "oneOf": [{"$ref": "#/$defs/cat"}, {"$ref": "#/$defs/a%20dog"}],
    "$defs": {
        "cat": record(kind={"const": "cat"}, lives=COUNT),
        "a dog": record(kind={"enum": ["dog"]}, lives={"type": "null"}),
    },
}

ENFORCED = [
    ({"type": "object"}, [{}, {"a": [1, -2.5e10, {"b": None}], "é\n": "🦜"}]),
    ({}, ["a", 1, None, [True]]),
    (record(["b"], a=TEXT, b=COUNT, c=TEXT), [{"b": 1}, {"a": "", "b": 1, "c": '"'}]),
    (record([], a=TEXT, b=False, c=TEXT), [{}, {"c": "x"}, {"a": "x"}]),
    # Keywords are also common names of properties.
    (record(title=COUNT, x=record(description=TEXT)), [{"title": 1, "x": {"description": ""}}]),
    (record(**{'a"\\b': COUNT, "not": COUNT}), [{'a"\\b': 1, "not": 2}]),
    ({"required": ["x"], "additionalProperties": COUNT}, [{"x": 1}]),
    (
        {"additionalProperties": COUNT, "propertyNames": {"enum": ["a"]}, "minProperties": 1},
        [{"a": 1}],
    ),
    (TREE, [{"value": 1, "children": [{"value": 2, "children": []}]}]),
    (PETS, [{"kind": "cat", "lives": 9}, {"kind": "dog", "lives": None}]),
    ({"allOf": [record(a=COUNT), record(a={"minimum": 7}, b=TEXT)]}, [{"a": 7, "b": ""}]),
    (
        record([], a=TEXT, b=TEXT) | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": ""}, {"b": ""}],
    ),
    ({"type": "string", "enum": ["a", "bcd", 1, None], "maxLength": 2}, ["a"]),
    ({"enum": [{"a": [1]}, 1.5, True]}, [{"a": [1]}, 1.5, True]),
    ({"type": ["string", "null"], "minLength": 2, "maxLength": 6}, [None, 'a"', "\n你好123"]),
    ({"type": "string", "minLength": 130, "maxLength": 300}, ["x" * n for n in (130, 257, 300)]),
    ({"type": "string", "pattern": r'^[^a-zé]\d{2}("|\\)$'}, ['你12"', "\t00\\"]),
    ({"type": "string", "pattern": "^https://"}, ["https://a.b"]),
    ({"type": "string", "pattern": "^[a-z]+$", "maxLength": 3}, ["abc"]),
    ({"type": "string", "format": "date"}, ["2024-02-29", "1999-12-31"]),
    ({"type": "string", "format": "uuid"}, ["123e4567-e89b-12d3-a456-426614174000"]),
    ({"type": "string", "format": "ipv4"}, ["10.0.255.1"]),
    ({"type": "string", "format": "email"}, ["a.b@c-d.org"]),
    ({"type": "integer", "exclusiveMinimum": 0}, [1, 10**18]),
    ({"type": "number", "minimum": -0.25, "exclusiveMaximum": 12}, [-0.25, 0, 0.5, 11.999]),
    ({"type": "array", "items": COUNT, "minItems": 2, "maxItems": 3}, [[1, 2], [1, 2, 3]]),
    ({"type": "array", "prefixItems": [TEXT, COUNT], "items": False}, [[], ["a"], ["a", 1]]),
    ({"type": "array"}, [[], [1, "a"]]),
]
