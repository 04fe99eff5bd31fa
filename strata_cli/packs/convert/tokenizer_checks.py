"""Refuses a tokenizer that does something which llama.cpp's would not do."""

from strata_cli.packs.convert.checkpoint import Json, UnconvertibleError

SPACE = "▁"  # SentencePiece's

# For each stage, the types of step that llama.cpp's tokenizer matches, and the settings that each must have.
_BYTE_LEVEL_STEPS: dict[str, dict[str, Json]] = {
    "normalizer": {},
    "pre_tokenizer": {"Split": {}, "Digits": {}, "ByteLevel": {}},
    "post_processor": {"ByteLevel": {}, "TemplateProcessing": {}},
    "decoder": {"ByteLevel": {}},
}
_SENTENCEPIECE_STEPS: dict[str, dict[str, Json]] = {
    "normalizer": {"Prepend": {"prepend": SPACE}, "Replace": {"pattern": {"String": " "}, "content": SPACE}},
    "pre_tokenizer": {"Metaspace": {"replacement": SPACE}},
    "post_processor": {"TemplateProcessing": {}},
    "decoder": {
        "Replace": {"pattern": {"String": SPACE}, "content": " "},
        "Strip": {"content": " ", "start": 1, "stop": 0},
        "Metaspace": {"replacement": SPACE},
        "ByteFallback": {},
        "Fuse": {},
    },
}


def _flatten(step: Json | None) -> list[Json]:
    if not step:
        return []
    if step["type"] != "Sequence":
        return [step]
    lists = (value for value in step.values() if isinstance(value, list))  # each stage has its own name for the list
    return [each for inner in next(lists, []) for each in _flatten(inner)]


def steps_of(tokenizer: Json, stage: str) -> list[Json]:
    return _flatten(tokenizer.get(stage))


def check_steps(tokenizer: Json, allowed: dict[str, dict[str, Json]]) -> None:
    for stage, known in allowed.items():
        for step in steps_of(tokenizer, stage):
            settings = known.get(step["type"])
            if settings is None or any(step.get(key, value) != value for key, value in settings.items()):
                raise UnconvertibleError(f"the tokenizer's {stage} {step['type']}")


def check_stages(tokenizer: Json) -> None:
    model = tokenizer["model"]
    if model.get("type", "BPE") != "BPE":
        raise UnconvertibleError(f"a tokenizer of the {model['type']} kind")
    for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(key):
            raise UnconvertibleError(f"the tokenizer's {key}")
    check_steps(tokenizer, _SENTENCEPIECE_STEPS if model.get("byte_fallback") else _BYTE_LEVEL_STEPS)
    # Cutting a text at each space changes nothing, unless a token spans one.
    cuts = any(step["type"] == "Metaspace" and step.get("split", True) for step in steps_of(tokenizer, "pre_tokenizer"))
    if cuts and any(SPACE in token[1:] for token in model["vocab"]):
        raise UnconvertibleError("the tokenizer's pre_tokenizer Metaspace, with split set")


def check_added_token(token: Json) -> None:
    for key in ("lstrip", "rstrip", "single_word"):
        if token.get(key):
            raise UnconvertibleError(f"{key} on the tokenizer's added token {token['content']!r}")


def leading_token(tokenizer: Json) -> str | None:
    """The token that the post-processor puts before a text. It may add nothing else."""
    templates = [step["single"] for step in steps_of(tokenizer, "post_processor") if "single" in step]
    if not templates:
        return None
    *before, text = templates[0]
    if len(templates) > 1 or len(before) > 1 or "Sequence" not in text:
        raise UnconvertibleError("the tokenizer's post_processor, which adds more to a text than BOS before it")
    return str(before[0]["SpecialToken"]["id"]) if before else None
