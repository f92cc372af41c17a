"""Reads templates and cases as JSON, and prints what transformers makes of each pair."""

import json
import sys

from transformers.utils.chat_template_utils import render_jinja_template


def render(template, case):
    messages = case.pop("messages")
    try:
        return render_jinja_template([messages], chat_template=template, **case)[0][0]
    except Exception:
        return None


templates, cases = json.load(sys.stdin)
json.dump([[render(template, dict(case)) for case in cases] for template in templates], sys.stdout)
