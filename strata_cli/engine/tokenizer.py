"""The tokenizer's process, which loads the vocabulary alone.

A huge prompt can't hold the engine up from here, and text that crashes llama.cpp's tokenizer ends no other request.
"""

import queue
import threading
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any

from strata_cli.base.child import connect_to_parent, or_leave
from strata_cli.engine.types.messages import Answer, Detokenize, Query, Ready, Seam, Tokenize, Tokenized

if TYPE_CHECKING:
    from strata_cli.llama.vocabulary import Vocabulary


def _locate(vocabulary: "Vocabulary", text: str, tokens: list[int], offsets: Sequence[int]) -> Iterator[int]:
    """For each offset in a text, the number of its tokens that end by then."""
    ends = list(accumulate(len(vocabulary.piece(token)) for token in tokens))
    added = (ends[-1] if ends else 0) - len(text.encode())  # such as SentencePiece's leading space
    done = size = 0
    for offset in offsets:
        size, done = size + len(text[done:offset].encode()), offset
        yield bisect_right(ends, size + min(added, 1))


def _stretches(vocabulary: "Vocabulary", query: Tokenize) -> Iterator[tuple[str | None, list[int]]]:
    """Each stretch of text with its tokens. A part that came as tokens has no text."""
    continuing = False
    for part in query.parts:
        if isinstance(part, str):
            for index, text in enumerate(vocabulary.split(part)):
                yield text, vocabulary.encode_stretch(text, continuing=continuing and not index)
        elif isinstance(part, list):
            yield None, part
        continuing = part is Seam.SEAM


def tokenize(vocabulary: "Vocabulary", query: Tokenize) -> Tokenized:
    tokens: list[int] = []
    positions: list[int] = []
    offsets, start = deque(query.offsets), 0
    for text, more in _stretches(vocabulary, query):
        end, inside = start + (1 if text is None else len(text)), []
        while offsets and offsets[0] < end:
            inside.append(offsets.popleft() - start)
        found = _locate(vocabulary, text, more, inside) if text and inside else inside
        positions += (len(tokens) + count for count in found)
        tokens += more
        start = end
    positions += [len(tokens)] * len(offsets)
    wants_bos = query.add_bos and (vocabulary.wants_bos or not tokens) and vocabulary.bos >= 0
    if wants_bos and tokens[:1] != [vocabulary.bos]:
        return Tokenized([vocabulary.bos, *tokens], [position + 1 for position in positions])
    return Tokenized(tokens, positions)


def main() -> None:
    messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
    parent = connect_to_parent(messages.put)

    def load(paths: Sequence[Path]) -> "Vocabulary":
        from strata_cli.llama.vocabulary import load_vocabulary

        vocabulary = load_vocabulary(paths)
        parent.send(Ready())
        return vocabulary

    def answer(query: Query) -> None:
        asked = query.question
        if asked is None:  # a ping
            parent.send(Answer(query.number, None))
        elif isinstance(asked, Detokenize) and asked.in_pieces:
            parent.send(Answer(query.number, list(map(vocabulary.piece, asked.tokens))))
        elif isinstance(asked, Detokenize):
            parent.send(Answer(query.number, vocabulary.detokenize(asked.tokens)))
        else:
            parent.send(Answer(query.number, tokenize(vocabulary, asked)))

    vocabulary = or_leave(parent, partial(load, messages.get()))
    while True:  # each query gets a thread of its own, so that a long one holds up no other
        threading.Thread(target=or_leave, args=(parent, partial(answer, messages.get())), daemon=True).start()


if __name__ == "__main__":
    main()
