"""LoRA adapters, which take turns on one pipeline."""
