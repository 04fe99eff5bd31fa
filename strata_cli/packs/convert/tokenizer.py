"""Translates tokenizer.json and its settings into GGUF metadata."""

import re
from collections.abc import Sequence

from gguf import GGUFWriter, TokenType

from strata_cli.base.files import read_text
from strata_cli.packs.convert.checkpoint import Checkpoint, Json, UnconvertibleError
from strata_cli.packs.convert.tokenizer_checks import check_added_token, check_stages, leading_token, steps_of
from strata_cli.packs.generation_config import token_ids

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


def _splitter_name(tokenizer: Json) -> str:
    steps = steps_of(tokenizer, "pre_tokenizer")
    rules = []
    for step in steps:
        if step["type"] == "Split" and step.get("behavior", "Isolated") == "Isolated" and not step.get("invert"):
            rules.append(step["pattern"].get("Regex"))
        elif step.get("add_prefix_space") or not step.get("individual_digits", True):
            rules.append(None)
        elif step.get("use_regex", True):
            rules.append(step["type"])
    name = _SPLITTERS.get(tuple(rules))
    if not name or steps[-1]["type"] != "ByteLevel":
        raise UnconvertibleError("this tokenizer's pre_tokenizer, whose rules llama.cpp has no name for")
    return name


def _added_tokens(checkpoint: Checkpoint, tokenizer: Json) -> dict[int, Json]:
    """By id, merged from the three files that transformers reads. A fine-tune may list its own in only one."""
    plain = checkpoint.settings("added_tokens.json", optional=True)
    described = checkpoint.settings("tokenizer_config.json", optional=True).get("added_tokens_decoder") or {}
    added = {number: {"content": text} for text, number in plain.items()}
    added |= {token["id"]: token for token in tokenizer.get("added_tokens") or ()}
    added |= {int(number): added.get(int(number), {}) | token for number, token in described.items()}
    for token in added.values():
        check_added_token(token)
    return added


def typed_tokens(model: Json, added: dict[int, Json], size: int) -> tuple[list[str], list[int]]:
    """Every token's text and type, by id. `model` is that part of tokenizer.json."""
    known = {
        number: (
            text,
            TokenType.BYTE if model.get("byte_fallback") and _BYTE_TOKEN.fullmatch(text) else TokenType.NORMAL,
        )
        for text, number in model["vocab"].items()
    }
    for number, token in added.items():
        known[number] = (token["content"], TokenType.CONTROL if token.get("special") else TokenType.USER_DEFINED)
    if (last := max(known)) >= size:
        raise UnconvertibleError(
            f"the tokenizer's token {known[last][0]!r}: its id is {last}, and the model has only {size} embeddings"
        )
    entries = [known.get(number, (f"[PAD{number}]", TokenType.UNUSED)) for number in range(size)]
    return [text for text, _ in entries], [int(kind) for _, kind in entries]


def _prepends_space(step: Json) -> bool:
    if step["type"] == "Metaspace":
        return bool(step.get("prepend_scheme", "always") != "never" and step.get("add_prefix_space", True))
    return bool(step["type"] == "Prepend")


def _add_word_rules(writer: GGUFWriter, tokenizer: Json, tokens: list[str]) -> None:
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in tokenizer["model"]["merges"]]
    if tokenizer["model"].get("byte_fallback"):
        # SentencePiece joins the pair with the best score first, which is the earliest merge.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        splitter = None
        steps = [*steps_of(tokenizer, "normalizer"), *steps_of(tokenizer, "pre_tokenizer")]
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        writer.add_add_space_prefix(any(map(_prepends_space, steps)))
    else:
        splitter = _splitter_name(tokenizer)
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(splitter)
        writer.add_token_merges([" ".join(pair) for pair in merges])
    # ignore_merges looks a whole word up in the vocabulary before merging. llama.cpp does so for llama-bpe only.
    if bool(tokenizer["model"].get("ignore_merges")) != (splitter == "llama-bpe"):
        raise UnconvertibleError("this tokenizer's ignore_merges, together with its pre_tokenizer")


def _add_special_tokens(
    writer: GGUFWriter, checkpoint: Checkpoint, tokenizer: Json, tokens: list[str], end_tokens: Sequence[int]
) -> None:
    settings = checkpoint.settings("special_tokens_map.json", optional=True)
    settings |= checkpoint.settings("tokenizer_config.json", optional=True)
    numbers = {token: number for number, token in enumerate(tokens)}

    def find(role: str) -> int | None:
        entry = settings.get(f"{role}_token")
        text = entry["content"] if isinstance(entry, dict) else entry
        if not text:
            return next(iter(token_ids(checkpoint.config.get(f"{role}_token_id"))), None)
        if text not in numbers:
            raise UnconvertibleError(f"the tokenizer's {role}_token {text!r}, which is not in its vocabulary")
        return numbers[text]

    adders = {"bos": writer.add_bos_token_id, "eos": writer.add_eos_token_id, "unk": writer.add_unk_token_id}
    for role, add in adders.items():
        if (number := find(role)) is not None:
            add(number)
    others = [number for number in reversed(end_tokens) if number != find("eos")]
    for add, number in zip((writer.add_eot_token_id, writer.add_eom_token_id), others, strict=False):
        add(number)
    if settings.get("add_eos_token"):
        raise UnconvertibleError("the tokenizer's add_eos_token, which ends every prompt")
    leading = leading_token(tokenizer)
    if leading is not None and numbers.get(leading, -1) != find("bos"):
        raise UnconvertibleError(f"the tokenizer's post_processor, which starts a text with {leading!r} and not BOS")
    adds_bos = settings.get("add_bos_token")
    writer.add_add_bos_token(leading is not None if adds_bos is None else adds_bos)


def _chat_template(checkpoint: Checkpoint) -> str | list[Json] | None:
    """One template, or several with names."""
    if (path := checkpoint.folder / "chat_template.jinja").exists():
        return read_text(path, 2**20)
    for name in ("chat_template.json", "tokenizer_config.json"):
        template: str | list[Json] | None = checkpoint.settings(name, optional=True).get("chat_template")
        if isinstance(template, list) and template and all(entry["name"] != "default" for entry in template):
            raise UnconvertibleError(f"the chat templates in {name}, of which none is the default")
        if template:
            return template
    return None


def add_tokenizer(writer: GGUFWriter, checkpoint: Checkpoint, vocabulary_size: int, end_tokens: Sequence[int]) -> None:
    tokenizer = checkpoint.settings("tokenizer.json")
    check_stages(tokenizer)
    tokens, types = typed_tokens(tokenizer["model"], _added_tokens(checkpoint, tokenizer), vocabulary_size)
    _add_word_rules(writer, tokenizer, tokens)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    _add_special_tokens(writer, checkpoint, tokenizer, tokens, end_tokens)
    if template := _chat_template(checkpoint):
        writer.add_chat_template(template)
