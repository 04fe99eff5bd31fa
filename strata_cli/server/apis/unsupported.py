"""Fields that would change the answer and that Strata doesn't honour. They are refused by name, never ignored."""

from collections.abc import Container
from typing import Any

from strata_cli.base.errors import RequestError
from strata_cli.base.json_values import Json

_OFF: tuple[Any, ...] = (0, "", [], {})  # 0 equals false too

# For each piece of advice: the fields, and their values that ask for nothing.
_GROUPS: dict[str, dict[str, tuple[Any, ...]]] = {
    "Use llama.cpp's samplers, such as temperature, top_k, top_p, min_p and the penalties, or logit_bias.": {
        **dict.fromkeys(("top_a", "use_beam_search", "bad_words", "allowed_token_ids", "logits_processors"), _OFF),
        **dict.fromkeys(("tfs_z", "length_penalty", "best_of"), (0, 1)),
        "watermarking": _OFF,
    },
    "End a reply with stop strings, stop_token_ids, max_tokens or ignore_eos.": {
        **dict.fromkeys(("include_stop_str_in_output", "n_indent"), _OFF),
        **dict.fromkeys(("t_max_predict_ms", "t_max_prompt_ms"), (-1, 0)),
        "repetition_detection": _OFF,
    },
    "Use logprobs on Chat Completions or Completions, with echo on the latter for a prompt's, and /tokenize.": {
        **dict.fromkeys(("logprobs", "n_probs", "post_sampling_probs", "logprob_token_ids", "echo"), _OFF),
        **dict.fromkeys(("return_token_ids", "return_tokens_as_token_ids", "return_prompt_text"), _OFF),
        "prompt_logprobs": (),
    },
    "Replies have one form, with no special tokens and with the reasoning apart from the answer.": {
        "skip_special_tokens": (True,),
        "reasoning_format": ("auto", "deepseek"),
        "response_fields": _OFF,
    },
    "Use Chat Completions, Completions or /completion for several choices.": {"n": (1,)},
    "Use a chat API for tools, and declare them as that API does.": dict.fromkeys(("tools", "functions"), _OFF),
    "A grammar applies to the whole answer.": dict.fromkeys(("grammar_lazy", "grammar_triggers"), _OFF),
    "Use Completions or /infill to fill in the middle.": {"suffix": _OFF},
    "Put what the model should read in the request's messages or prompt, and shorten it yourself.": {
        **dict.fromkeys(("documents", "prompt_embeds", "truncate_prompt_tokens", "compaction"), _OFF),
        **dict.fromkeys(("system", "system_prompt", "instructions", "images", "image_data"), _OFF),
        "prompt": _OFF,  # a stored one, on Responses
    },
    "Start the server with --chat-template, or write the prompt yourself on Completions.": {
        "chat_template": _OFF,
        "add_generation_prompt": (True,),
    },
    "This server keeps no conversations. Send the whole history, and wait for the reply.": dict.fromkeys(
        ("previous_response_id", "conversation", "thread", "background"), _OFF
    ),
    "This server runs no tools or services itself. Declare tools that the client runs.": {
        **dict.fromkeys(("mcp_servers", "container", "moderation"), _OFF),
        "web_search_options": (),
    },
    "Replies are text.": {"audio": _OFF, "modalities": ([], ["text"])},
    "Start the server with --lora.": {"lora": _OFF},
}
UNSUPPORTED = {name: (idle, advice) for advice, fields in _GROUPS.items() for name, idle in fields.items()}


def refuse_unsupported(body: Json, honoured: Container[str]) -> None:
    for name, (idle, advice) in UNSUPPORTED.items():
        if name not in honoured and body.get(name) not in (None, *idle):
            raise RequestError(f"{name} isn't supported here. {advice}")
