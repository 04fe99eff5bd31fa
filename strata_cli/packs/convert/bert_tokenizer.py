"""Translates the tokenizer.json of a BERT-family model: WordPiece, RoBERTa's byte pairs, or XLM-RoBERTa's Unigram."""

import base64

from gguf import GGUFWriter, TokenType

from strata_cli.packs.convert.checkpoint import Checkpoint, Json, UnconvertibleError
from strata_cli.packs.convert.tokenizer import typed_tokens
from strata_cli.packs.convert.tokenizer_checks import SPACE, check_steps, steps_of

# By kind of tokenizer, the steps that llama.cpp's matches.
_STEPS: dict[str, dict[str, dict[str, Json]]] = {
    "WordPiece": {
        "normalizer": {"BertNormalizer": {"clean_text": True, "handle_chinese_chars": True}},
        "pre_tokenizer": {"BertPreTokenizer": {}},
    },
    "BPE": {"normalizer": {}, "pre_tokenizer": {"ByteLevel": {"add_prefix_space": False, "use_regex": True}}},
    "Unigram": {
        "normalizer": {"Precompiled": {}, "Replace": {"pattern": {"Regex": " {2,}"}}, "Strip": {}},
        "pre_tokenizer": {"WhitespaceSplit": {}, "Metaspace": {"replacement": SPACE, "add_prefix_space": True}},
    },
}


def _kind_of(model: Json) -> str:
    """Older files leave the type out."""
    guess = "Unigram" if isinstance(model["vocab"], list) else "BPE" if "merges" in model else "WordPiece"
    kind = str(model.get("type", guess))
    if kind not in _STEPS or model.get("byte_fallback") or model.get("end_of_word_suffix"):
        raise UnconvertibleError(f"this {kind} tokenizer")
    if (model.get("continuing_subword_prefix") or "") != ("##" if kind == "WordPiece" else ""):
        raise UnconvertibleError("the tokenizer's continuing_subword_prefix")
    return kind


def _add_word_pieces(writer: GGUFWriter, tokenizer: Json, tokens: list[str], types: list[int]) -> list[str]:
    """WordPiece marks the pieces that continue a word, and llama.cpp those that start one."""
    (normalizer,) = steps_of(tokenizer, "normalizer")
    lowercase, strips = normalizer.get("lowercase", True), normalizer.get("strip_accents")
    writer.add_tokenizer_model("bert")
    writer.add_bool("tokenizer.ggml.normalizer.lowercase", lowercase)
    writer.add_bool("tokenizer.ggml.normalizer.strip_accents", lowercase if strips is None else strips)

    def respelled(token: str, kind: int) -> str:
        if kind != TokenType.NORMAL:
            return token
        return token[2:] if token.startswith("##") and len(token) > 2 else SPACE + token

    return list(map(respelled, tokens, types))


def _add_byte_pairs(writer: GGUFWriter, tokenizer: Json) -> None:
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("roberta-bpe")
    writer.add_token_merges(
        [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]]
    )


def _add_unigram(writer: GGUFWriter, tokenizer: Json, size: int) -> None:
    scores = [float(score) for _, score in tokenizer["model"]["vocab"]]
    steps = {step["type"]: step for stage in ("normalizer", "pre_tokenizer") for step in steps_of(tokenizer, stage)}
    writer.add_tokenizer_model("t5")
    writer.add_token_scores(scores + [0.0] * (size - len(scores)))
    writer.add_add_space_prefix(steps["Metaspace"].get("prepend_scheme") != "never")
    writer.add_remove_extra_whitespaces(bool(steps.keys() & {"WhitespaceSplit", "Replace"}))
    if "Precompiled" in steps:
        writer.add_precompiled_charsmap(base64.b64decode(steps["Precompiled"]["precompiled_charsmap"]))


def _frame(tokenizer: Json) -> tuple[str, str, bool]:
    """The tokens before and after a text, and whether the second comes twice between a query and a document."""
    for step in steps_of(tokenizer, "post_processor"):
        if step["type"] in ("BertProcessing", "RobertaProcessing"):
            return step["cls"][0], step["sep"][0], step["type"] == "RobertaProcessing"
        if step["type"] == "TemplateProcessing":
            single, pair = (
                [part.get("SpecialToken", {}).get("id") for part in step[key]] for key in ("single", "pair")
            )
            first, last = single[0], single[-1]
            pairs = [first, None, last, None, last], [first, None, last, last, None, last]
            if first and last and single == [first, None, last] and pair in pairs:
                return first, last, pair == pairs[1]
    raise UnconvertibleError("the tokenizer's post_processor, which must put one token before a text and one after")


def _add_frame(writer: GGUFWriter, tokenizer: Json, tokens: list[str]) -> None:
    first, last, is_doubled = _frame(tokenizer)
    writer.add_bos_token_id(tokens.index(first))
    writer.add_eos_token_id(tokens.index(last))
    writer.add_sep_token_id(tokens.index(last))
    writer.add_add_bos_token(True)
    writer.add_add_eos_token(True)
    writer.add_add_sep_token(is_doubled)
    model = tokenizer["model"]
    unknown = tokens.index(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")
    if unknown is not None:
        writer.add_unk_token_id(unknown)


def add_bert_tokenizer(writer: GGUFWriter, checkpoint: Checkpoint, size: int) -> None:
    tokenizer = checkpoint.settings("tokenizer.json")
    model = tokenizer["model"]
    kind = _kind_of(model)
    check_steps(tokenizer, _STEPS[kind])
    lowers_already = any(step.get("lowercase") for step in steps_of(tokenizer, "normalizer"))
    if checkpoint.settings("sentence_bert_config.json", optional=True).get("do_lower_case") and not lowers_already:
        raise UnconvertibleError("do_lower_case in sentence_bert_config.json, with a tokenizer that keeps case")
    numbers = {text: n for n, (text, _) in enumerate(model["vocab"])} if kind == "Unigram" else model["vocab"]
    added = {token["id"]: token for token in tokenizer.get("added_tokens") or ()}
    tokens, types = typed_tokens({"vocab": numbers}, added, size)
    _add_frame(writer, tokenizer, tokens)
    if kind == "WordPiece":
        tokens = _add_word_pieces(writer, tokenizer, tokens, types)
    elif kind == "BPE":
        _add_byte_pairs(writer, tokenizer)
    else:
        _add_unigram(writer, tokenizer, size)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
