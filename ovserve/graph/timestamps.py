"""Timestamps are 64-bit join keys. The ends of the range have MediaPipe's special meanings."""

PRE_STREAM = -(2**63) + 2
"""A header: the only packet of its stream, before all others."""
POST_STREAM = 2**63 - 3
"""A summary: the only packet of its stream, after all others."""
DONE = 2**63 - 1
"""The bound of a closed stream."""
