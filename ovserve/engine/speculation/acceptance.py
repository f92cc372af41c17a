"""Estimates of how often speculation guesses the next token. Knows no pipeline."""

from collections.abc import Iterable, Sequence

RECENT_TOKENS = 16
"""About how many tokens an estimate remembers."""
HOPEFUL = 0.7
DOUBTFUL = 0.2
SHORT_PROMPT = 128
"""Below this many tokens, a prompt has little for prompt lookup to copy."""


def as_text(token_ids: Iterable[int]) -> str:
    """One character for each token, so that the fast searches of `str` apply."""
    return "".join(map(chr, token_ids))


class Acceptance:
    """One job's recent share of right guesses."""

    def __init__(self, expected: float) -> None:
        self.rate = expected
        self.guesses = 0
        self.hits = 0

    def record(self, token_ids: Sequence[int], accepted: int, drafted: int) -> None:
        """Take in one step. A draft model gives evidence only in steps in which it drafted."""
        for _ in range(accepted):
            self._note(hit=True)
        if accepted < drafted:
            self._note(hit=False)

    def _note(self, *, hit: bool) -> None:
        self.rate += (hit - self.rate) / RECENT_TOKENS
        self.guesses += 1
        self.hits += hit


class LookupAcceptance(Acceptance):
    """Prompt lookup's guesses follow from the tokens, so it is measured without being run."""

    def __init__(self, expected: float, prompt: Sequence[int], ngram_size: int) -> None:
        super().__init__(expected)
        self._text = as_text(prompt)
        self._ngram_size = ngram_size

    def record(self, token_ids: Sequence[int], accepted: int, drafted: int) -> None:
        for token in as_text(token_ids):
            self._note(hit=token == self._guess())
            self._text += token

    def _guess(self) -> str | None:
        """As GenAI does: what followed the first earlier copy of the longest ending."""
        text = self._text
        for size in range(min(self._ngram_size, len(text) - 1), 0, -1):
            found = text.find(text[-size:], 0, len(text) - 1)
            if found >= 0:
                return text[found + size]
        return None


class Expectations:
    """What to expect of a new job: what jobs with prompts of about its length have shown."""

    def __init__(self, *, copies_prompt: bool) -> None:
        self._copies_prompt = copies_prompt
        self._rates: dict[int, float] = {}

    def rate(self, prompt_length: int) -> float:
        little_to_copy = self._copies_prompt and prompt_length < SHORT_PROMPT
        return self._rates.get(prompt_length.bit_length(), DOUBTFUL if little_to_copy else HOPEFUL)

    def learn(self, prompt_length: int, acceptance: Acceptance) -> None:
        rate = self.rate(prompt_length)
        if acceptance.guesses:
            weight = min(acceptance.guesses / 128, 0.5)
            rate += (acceptance.hits / acceptance.guesses - rate) * weight
        elif not self._copies_prompt:
            # A draft that is never run is never measured, so hope returns until it is tried again.
            rate += (1 - rate) / 50
        self._rates[prompt_length.bit_length()] = rate
