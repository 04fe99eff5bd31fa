"""An encoder's process. It answers one query at a time, and gives way to a chat model's process for the CPU."""

import logging
import queue
import sys
from array import array
from bisect import bisect_right
from typing import TYPE_CHECKING, Any

import psutil

from strata_cli.base.child import connect_to_parent, or_leave
from strata_cli.base.errors import RequestError, StrataError
from strata_cli.engine.encoder.messages import EncoderInfo, Frame, Framed, Input
from strata_cli.engine.types.messages import Answer, Log

if TYPE_CHECKING:
    from strata_cli.llama.framing import Framing

_NICENESS = 5


def _lower_priority() -> None:
    """Before any thread that computes is started, since on Linux each has a priority of its own."""
    process = psutil.Process()
    if sys.platform == "win32":
        process.nice(psutil.BELOW_NORMAL_PRIORITY_CLASS)
    else:
        process.nice(max(process.nice(), _NICENESS))


def _cut_document(framing: "Framing", query: str, document: str, most: int) -> list[int]:
    """The pair with the longest start of the document that fits."""
    if (without := len(framing.pair(query, ""))) >= most:
        raise RequestError(
            f"The query takes {without:,} of {most:,} tokens, and leaves none for a document. Shorten it."
        )
    lengths = range(len(document))
    fitting = bisect_right(lengths, most, key=lambda length: len(framing.pair(query, document[:length])))
    return framing.pair(query, document[: fitting - 1])


def _frame(framing: "Framing", given: Input, asked: Frame) -> Framed:
    if not isinstance(given, str):
        if given and not 0 <= min(given) <= max(given) < framing.vocabulary.size:
            raise RequestError(
                f"Token ids must be from 0 to {framing.vocabulary.size - 1:,} for this model. These may be another "
                "tokenizer's: send text, which in LangChain is check_embedding_ctx_length=False."
            )
        return Framed(array("i", given[: asked.cut_to]), len(given))
    tokens, kept_at_end = framing.text(given) if asked.query is None else (framing.pair(asked.query, given), 0)
    length = len(tokens)
    if asked.cut_to and length > asked.cut_to:
        if asked.query is None:
            del tokens[max(asked.cut_to - kept_at_end, 0) : length - kept_at_end]
        else:
            tokens = _cut_document(framing, asked.query, given, asked.cut_to)
    return Framed(array("i", tokens), length)


def main() -> None:
    _lower_priority()
    messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
    parent = connect_to_parent(messages.put)

    def serve() -> None:
        from strata_cli.llama.encoder import Encoder
        from strata_cli.llama.framing import Framing

        def answer(asked: Any) -> object:
            if isinstance(asked, Frame):
                return [_frame(framing, given, asked) for given in asked.inputs]
            return encoder.compute(asked.texts, on_one_thread=asked.on_one_thread)

        loading = messages.get()
        spec = loading.question
        encoder = Encoder(spec, lambda text: parent.send(Log(logging.WARNING, f"{spec.name}: {text}")))
        framing = Framing(encoder.model, spec.shards.header)
        parent.send(Answer(loading.number, EncoderInfo(encoder.width, encoder.most_texts)))
        while query := messages.get():
            try:
                parent.send(Answer(query.number, answer(query.question)))
            except StrataError as error:
                parent.send(Answer(query.number, error))

    or_leave(parent, serve)


if __name__ == "__main__":
    main()
