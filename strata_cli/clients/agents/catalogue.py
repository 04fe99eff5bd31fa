"""The clients, by the names that users type."""

from strata_cli.clients.agents import aider, apps, claude_code, codex, lm_eval, opencode, pi, qwen_code

# For `strata launch`.
AGENTS = {
    "claude-code": claude_code.CLAUDE_CODE,
    "codex": codex.CODEX,
    "opencode": opencode.OPENCODE,
    "pi": pi.PI,
    "qwen-code": qwen_code.QWEN_CODE,
    "aider": aider.AIDER,
}

# For `strata connect`.
CONNECTIONS = {
    "claude-code": claude_code.connection,
    "codex": codex.connection,
    "opencode": opencode.connection,
    "lm-eval": lm_eval.connection,
    "zed": apps.zed,
    "continue": apps.continue_,
    "open-webui": apps.open_webui,
}
