"""Runs in the oracle's environment: parses the cases on standard input with transformers."""

import json
import sys

from transformers.utils.chat_parsing import parse_response


def parse(case):
    try:
        return parse_response(case["output"], case["template"], prefix="", tools=case["tools"])
    except (ValueError, KeyError):
        return "malformed"


json.dump([parse(case) for case in json.load(sys.stdin)], sys.stdout)
