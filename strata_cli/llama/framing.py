"""The tokens that an encoder reads for a text, or for a query and a document, laid out as llama-server does."""

import re
import unicodedata
from collections.abc import Iterator
from itertools import pairwise

from strata_cli.base.patterns import longest_of
from strata_cli.llama.library import llama
from strata_cli.llama.vocabulary import Vocabulary
from strata_cli.packs.header import Header

_PLACEHOLDER = re.compile(r"\{(query|document)\}")
_PROBE = "a"
STRIP_ACCENTS_KEY = "tokenizer.ggml.normalizer.strip_accents"
_MOST_AT_ONCE = 256  # user-defined tokens. llama.cpp's time is quadratic in their number.


def _strips_accents(header: Header) -> bool:
    lowers = header.metadata.get("tokenizer.ggml.normalizer.lowercase", True)
    strips = header.metadata.get(STRIP_ACCENTS_KEY, lowers)
    return header.metadata.get("tokenizer.ggml.model") == "bert" and bool(strips)


def _without_accents(text: str) -> str:
    """As BERT strips them. llama.cpp's own way also drops the vowels of Hindi and most of each Korean syllable."""
    if text.isascii():
        return text
    parts = (part for character in text for part in unicodedata.normalize("NFD", character))
    return "".join(part for part in parts if unicodedata.category(part) != "Mn")


def _user_defined(vocabulary: Vocabulary) -> Iterator[str]:
    """The spellings that llama.cpp takes for one token even in plain text. Gemma's line break is one."""
    for text, token in vocabulary.special.items():
        if llama.llama_vocab_get_attr(vocabulary.handle, token) & llama.LLAMA_TOKEN_ATTR_USER_DEFINED:
            yield text


class Framing:
    def __init__(self, model: int, header: Header) -> None:
        self._strips_accents = _strips_accents(header)
        self.vocabulary = vocabulary = Vocabulary(model)
        self._user_defined = re.compile(longest_of(_user_defined(vocabulary)))
        bare, framed = vocabulary.encode_plain(_PROBE), vocabulary.encode_plain(_PROBE, framed=True)
        start = framed.index(bare[0]) if bare else 0
        self._opening, self._closing = framed[:start], framed[start + len(bare) :]
        template = llama.llama_model_chat_template(model, b"rerank")
        # Text and special tokens in turn.
        self._template = template and re.split(f"({longest_of(vocabulary.special)})", template.decode(errors="replace"))

    def _encode(self, text: str) -> list[int]:
        """A cut before a user-defined token changes no token."""
        if self._strips_accents:
            text = _without_accents(text)
        starts = [match.start() for match in self._user_defined.finditer(text)]
        cuts = [0, *starts[_MOST_AT_ONCE::_MOST_AT_ONCE], len(text)]
        return [token for start, end in pairwise(cuts) for token in self.vocabulary.encode_plain(text[start:end])]

    def text(self, text: str) -> tuple[list[int], int]:
        """Its tokens, and how many of the last must stay if it is cut."""
        return [*self._opening, *self._encode(text), *self._closing], len(self._closing)

    def pair(self, query: str, document: str) -> list[int]:
        vocabulary = self.vocabulary
        if self._template:
            return self._in_template({"query": query, "document": document})
        separator = llama.llama_vocab_sep(vocabulary.handle)
        start = [vocabulary.bos] if vocabulary.wants_bos else []
        end_token = vocabulary.eos if vocabulary.eos >= 0 else separator
        end = [end_token] if llama.llama_vocab_get_add_eos(vocabulary.handle) else []
        between = [separator] if llama.llama_vocab_get_add_sep(vocabulary.handle) else []
        return [*start, *self._encode(query), *end, *between, *self._encode(document), *end]

    def _in_template(self, values: dict[str, str]) -> list[int]:
        """The template's own special tokens are the only ones."""
        tokens = []
        for index, part in enumerate(self._template):
            if index % 2:
                tokens.append(self.vocabulary.special[part])
            else:
                tokens += self._encode(_PLACEHOLDER.sub(lambda match: values[match[1]], part))
        return tokens
