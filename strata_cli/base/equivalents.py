"""What other tools call Strata's settings: llama.cpp, Ollama, vLLM and the original Strata."""

# By our name. Theirs are spelled as in config.toml, whether they are flags or keys.
_THEIR_NAMES = {
    "max_context": "c ctx ctx_size n_ctx num_ctx context context_size context_length context_window max_model_len",
    "threads": "t n_threads num_thread num_threads pool_workers",
    "kv": "ctk ctv cache_type_k cache_type_v kv_cache_type kv_cache_dtype",
    "prefill": "b ub batch_size ubatch_size n_batch n_ubatch num_batch",
    "parallel": "np n_parallel num_parallel max_num_seqs",
    "prefix_cache_mib": "cram cache_ram",
    "chat_template": "chat_template_file template",
    "spec": "draft draft_max spec_draft_n_max",
    "mtp": "md model_draft",
    "tensor_split": "ts",
    "temperature": "temp",
    "repeat_penalty": "repetition_penalty",
    "idle_unload": "keep_alive keepalive sleep_idle_seconds",
    "allow_origin": "origins allowed_origins",
    "system": "sys system_prompt",
    "system_file": "sysf system_prompt_file",
}
_MODEL = "Name the model after the command, with no flag: `strata chat MODEL` or `strata serve MODEL`."
_ADVICE = {
    "m model hf hf_repo": _MODEL,
    "native": f"{_MODEL} Give its GGUF file, or any shard of it.",
    "pack ple_gguf": f"{_MODEL} Give its GGUF file: Strata makes its own pack, and finds the other shards.",
    "config": "Settings go in config.toml, whose place `strata doctor` shows. STRATA_HOME chooses another folder.",
    "ngl n_gpu_layers gpu_layers num_gpu cmoe cpu_moe ncmoe n_cpu_moe ot override_tensor": (
        "Strata places the layers and the experts itself. --expert-cache and --vram-reserve-mib limit its use of VRAM."
    ),
    "fa flash_attn flash_attention jinja": "Leave it out: Strata decides that itself.",
    "alias served_model_name": "A model answers to its pack's name, which `strata models rename` changes.",
    "max_tokens n_predict num_predict": "Set a reply's length in each request, or with `strata chat --max-tokens`.",
}


def our_name(theirs: str) -> str | None:
    return next((ours for ours, names in _THEIR_NAMES.items() if theirs in names.split()), None)


def advice_for(theirs: str) -> str | None:
    """For one that no setting of ours stands for."""
    return next((advice for names, advice in _ADVICE.items() if theirs in names.split()), None)
