"""Model formats: messages to token ids, and generated text to events. No I/O."""
