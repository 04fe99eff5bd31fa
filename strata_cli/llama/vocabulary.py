"""A model's tokens. Safe to use from any thread."""

import ctypes
from collections.abc import Iterable, Sequence

from strata_cli.llama.library import llama

_SPECIAL = llama.LLAMA_TOKEN_ATTR_CONTROL | llama.LLAMA_TOKEN_ATTR_USER_DEFINED | llama.LLAMA_TOKEN_ATTR_UNKNOWN


class Vocabulary:
    def __init__(self, model: int) -> None:
        self.handle = llama.llama_model_get_vocab(model)
        self.size: int = llama.llama_vocab_n_tokens(self.handle)
        self.bos: int = llama.llama_vocab_bos(self.handle)
        self.eos: int = llama.llama_vocab_eos(self.handle)
        self.wants_bos: bool = llama.llama_vocab_get_add_bos(self.handle)
        self._pieces: dict[int, bytes] = {}
        kinds = [llama.llama_vocab_get_attr(self.handle, token) for token in range(self.size)]
        special = [token for token, kind in enumerate(kinds) if kind & _SPECIAL]
        self.special = {self.piece(token).decode(errors="replace"): token for token in special}
        self.control = frozenset(token for token in special if kinds[token] & llama.LLAMA_TOKEN_ATTR_CONTROL)
        self.endings = frozenset(t for t in (*special, self.eos) if t >= 0 and llama.llama_vocab_is_eog(self.handle, t))
        self._line_break = self._tokenize("\n")
        self._adds_space = self.decode(self._line_break).startswith(" ")

    def piece(self, token: int) -> bytes:
        """A token's bytes, control tokens spelled out. Empty for the ids that stand for a picture."""
        if token < 0:
            return b""
        if (piece := self._pieces.get(token)) is None:
            size = -llama.llama_token_to_piece(self.handle, token, None, 0, 0, True)
            buffer = ctypes.create_string_buffer(size)
            llama.llama_token_to_piece(self.handle, token, buffer, size, 0, True)
            piece = self._pieces[token] = buffer.raw
        return piece

    def decode(self, tokens: Iterable[int]) -> str:
        return b"".join(map(self.piece, tokens)).decode(errors="replace")

    def detokenize(self, tokens: Sequence[int]) -> str:
        """The inverse of `encode`."""
        text = self.decode(tokens)
        return text.removeprefix(" ") if self._adds_space else text

    def _tokenize(self, text: str) -> list[int]:
        data = text.encode()
        room = 3 * len(data) + 8  # SentencePiece spells a space with three bytes
        tokens = (llama.llama_token * room)()
        count = llama.llama_tokenize(self.handle, data, len(data), tokens, room, False, True)
        return list(tokens[:count])

    def encode(self, text: str, *, continuing: bool = False) -> list[int]:
        """Text that spells a special token becomes that token. No BOS is added."""
        if continuing and self._adds_space:
            # SentencePiece puts a space before a text, so let a line break take it.
            tokens = self._tokenize("\n" + text)
            if tokens[: len(self._line_break)] == self._line_break:
                return tokens[len(self._line_break) :]
        return self._tokenize(text)
