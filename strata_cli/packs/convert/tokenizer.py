"""Translates tokenizer.json and its settings into GGUF metadata."""

import re
from collections.abc import Iterator
from typing import Any

from gguf import GGUFWriter, TokenType

from strata_cli.base.errors import StrataError
from strata_cli.base.files import read_text
from strata_cli.packs.convert.checkpoint import Checkpoint, Json

_WORD_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp splits text into words by rules that it knows by name. These are the steps that each name stands for.
_SPLITTERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_WORD_PATTERN.replace("DIGITS", r"\p{N}{1,3}"),): "llama-bpe",
    (_WORD_PATTERN.replace("DIGITS", r"\p{N}"),): "qwen2",
}
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


def _steps(stage: Json | None) -> Iterator[Json]:
    """Flattens a stage of the tokenizer, which may be a sequence of steps."""
    if stage and stage["type"] == "Sequence":
        for inner in stage.get("pretokenizers") or stage.get("processors") or stage.get("normalizers") or ():
            yield from _steps(inner)
    elif stage:
        yield stage


def _unsupported(checkpoint: Checkpoint) -> StrataError:
    return StrataError(
        f"Strata can't convert the kind of tokenizer in {checkpoint.folder / 'tokenizer.json'}.\n"
        "Use a GGUF of this model, or make one with llama.cpp's convert_hf_to_gguf.py."
    )


def _splitter_name(tokenizer: Json) -> str | None:
    steps = []
    for step in _steps(tokenizer.get("pre_tokenizer")):
        if step["type"] == "Split":
            steps.append(step["pattern"].get("Regex"))
        elif step.get("add_prefix_space") or not step.get("individual_digits", True):
            return None
        elif step.get("use_regex", True):
            steps.append(step["type"])
    return _SPLITTERS.get(tuple(steps))


def _vocabulary(tokenizer: Json, size: int) -> tuple[list[str], list[int]]:
    model = tokenizer["model"]
    known = {
        number: (
            text,
            TokenType.BYTE if model.get("byte_fallback") and _BYTE_TOKEN.fullmatch(text) else TokenType.NORMAL,
        )
        for text, number in model["vocab"].items()
    }
    for added in tokenizer.get("added_tokens", ()):
        known[added["id"]] = (added["content"], TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED)
    entries = [known.get(number, (f"[PAD{number}]", TokenType.UNUSED)) for number in range(size)]
    return [text for text, _ in entries], [int(kind) for _, kind in entries]


def _add_word_rules(writer: GGUFWriter, checkpoint: Checkpoint, tokenizer: Json, tokens: list[str]) -> None:
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in tokenizer["model"]["merges"]]
    if tokenizer["model"].get("byte_fallback"):
        # SentencePiece joins the pair with the best score first, which is the earliest merge.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        steps = [*_steps(tokenizer.get("normalizer")), *_steps(tokenizer.get("pre_tokenizer"))]
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        writer.add_add_space_prefix(
            any(step["type"] == "Prepend" or step.get("prepend_scheme") in ("first", "always") for step in steps)
        )
    elif splitter := _splitter_name(tokenizer):
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(splitter)
        writer.add_token_merges([" ".join(pair) for pair in merges])
    else:
        raise _unsupported(checkpoint)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _add_special_tokens(writer: GGUFWriter, checkpoint: Checkpoint, tokenizer: Json, tokens: list[str]) -> None:
    settings = checkpoint.settings("tokenizer_config.json", optional=True)
    numbers = {token: number for number, token in enumerate(tokens)}

    def find(role: str) -> int | None:
        entry = settings.get(f"{role}_token")
        text = entry["content"] if isinstance(entry, dict) else entry
        return numbers.get(text or "", next(iter(_as_list(checkpoint.config.get(f"{role}_token_id"))), None))

    adders = {"bos": writer.add_bos_token_id, "eos": writer.add_eos_token_id, "unk": writer.add_unk_token_id}
    for role, add in adders.items():
        if (number := find(role)) is not None:
            add(number)
    endings = _as_list(checkpoint.settings("generation_config.json", optional=True).get("eos_token_id"))
    others = [number for number in reversed(endings) if number != find("eos")]
    for add, number in zip((writer.add_eot_token_id, writer.add_eom_token_id), others, strict=False):
        add(number)
    templates = [step["single"] for step in _steps(tokenizer.get("post_processor")) if "single" in step]
    writer.add_add_bos_token(settings.get("add_bos_token", any("SpecialToken" in single[0] for single in templates)))


def _chat_template(checkpoint: Checkpoint) -> str | None:
    if (path := checkpoint.folder / "chat_template.jinja").exists():
        return read_text(path, 2**20)
    for name in ("chat_template.json", "tokenizer_config.json"):
        template = checkpoint.settings(name, optional=True).get("chat_template")
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}.get("default")
        if template:
            return str(template)
    return None


def add_tokenizer(writer: GGUFWriter, checkpoint: Checkpoint, vocabulary_size: int) -> None:
    tokenizer = checkpoint.settings("tokenizer.json")
    if tokenizer["model"].get("type", "BPE") != "BPE":
        raise _unsupported(checkpoint)
    tokens, types = _vocabulary(tokenizer, vocabulary_size)
    _add_word_rules(writer, checkpoint, tokenizer, tokens)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    _add_special_tokens(writer, checkpoint, tokenizer, tokens)
    if template := _chat_template(checkpoint):
        writer.add_chat_template(template)
