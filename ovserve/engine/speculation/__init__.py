"""Draft models, EAGLE3 and prompt lookup, and choosing when to use them."""
