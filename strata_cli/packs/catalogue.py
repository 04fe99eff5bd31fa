"""The models that have short names. Sizes and file names are read from the Hub, since publishers change them."""

STARTER_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"

# Those that `strata pack` suggests, the least capable first.
SUGGESTED = {
    "granite": STARTER_MODEL,
    "gpt-oss": "ggml-org/gpt-oss-20b-GGUF",
    "qwen3.6": "unsloth/Qwen3.6-35B-A3B-MTP-GGUF",
    "qwen3.8": "ISTA-DASLab/Qwen3.8-Flash-Next-GSQ-RCO-GGUF",
}
# For a repository that lacks its model's MTP head, another that has it.
HEAD_REPOSITORIES = {SUGGESTED["qwen3.8"].lower(): "ggml-org/Qwen3.8-Flash-Next-GGUF"}
SHORT_NAMES = {
    **SUGGESTED,
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smolvlm": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
}
