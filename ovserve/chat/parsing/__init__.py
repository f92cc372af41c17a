"""The `response_template` language, and the streaming parser that follows it."""
