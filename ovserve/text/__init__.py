"""Between text and token ids: the tokenizer, incremental decoding and stop strings."""
