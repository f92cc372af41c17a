"""Reads cases as JSON, and prints the ids that tml-renderers gives them.

It also writes its vocabulary, o200k_base, into the folder that the second argument names.
"""

import base64
import json
import site
import sys
from pathlib import Path

site.addsitedir(sys.argv[1])

from tml_renderers import chat, tokenizers, v0

ORDINARY_TOKENS = 199_998

tokenizer = tokenizers.O200kBaseChatTokenizer()
Path(sys.argv[2], "o200k_base.tiktoken").write_bytes(
    b"".join(
        b"%s %d\n" % (base64.b64encode(tokenizer.decode_bytes([rank])), rank)
        for rank in range(ORDINARY_TOKENS)
    )
)


def render(case):
    messages = chat.OpenAIMessage.from_openai_chat_dicts(case["messages"], tools=case["tools"])
    spans, _ = v0.Renderer(tokenizer).render_for_completion_with_effort(messages, case["effort"])
    return [token for span in spans for token in span.span.tokens]


json.dump([render(case) for case in json.load(sys.stdin)], sys.stdout)
