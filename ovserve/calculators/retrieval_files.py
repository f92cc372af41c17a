"""Cuts a folder of text files into passages."""

import os
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

from ovserve.store.files import read_text
from ovserve.types import LoadError

SUFFIXES = (".txt", ".md")


def read_passages(folder: Path, max_characters: int) -> list[tuple[str, str]]:
    """Each passage's file and text."""
    if not folder.is_dir():
        raise LoadError(f"There is no folder {folder}. Set `folder` to one that holds text files.")
    passages = [
        # A name need not be UTF-8, but a reply must.
        (os.fsencode(path.relative_to(folder).as_posix()).decode(errors="replace"), text)
        for path in sorted(folder.rglob("*"))
        if _is_document(path, folder)
        for text in split_text(_read(path), max_characters)
    ]
    if not passages:
        raise LoadError(f"{folder} holds no text. Add {' or '.join(SUFFIXES)} files to it.")
    return passages


def split_text(text: str, max_characters: int) -> Iterator[str]:
    """As many whole paragraphs as fit. A longer one is cut between sentences, or else words."""
    passage = ""
    for separator, piece in _pieces(text, max_characters):
        if passage and len(passage) + len(separator) + len(piece) > max_characters:
            yield passage
            passage = ""
        passage += separator + piece if passage else piece
    if passage:
        yield passage


def _pieces(text: str, max_characters: int) -> Iterator[tuple[str, str]]:
    """Each with what separates it from the one before."""
    lines = "\n".join(" ".join(line.split()) for line in text.splitlines())
    for paragraph in filter(None, re.split(r"\n\n+", lines.strip())):
        pieces = [paragraph]
        if len(paragraph) > max_characters:
            sentences = re.split(r"(?<=[.!?])\s|(?<=[。！？])", paragraph)
            pieces = [part for each in sentences for part in textwrap.wrap(each, max_characters)]
        for index, piece in enumerate(pieces):
            yield " " if index else "\n\n", piece


def _is_document(path: Path, folder: Path) -> bool:
    hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
    return path.suffix.lower() in SUFFIXES and not hidden and path.is_file()


def _read(path: Path) -> str:
    if "\0" in (text := read_text(path)):
        raise LoadError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    return text
