"""The agents that can be launched, by the names that users type."""

from strata_cli.clients.agents.claude_code import CLAUDE_CODE
from strata_cli.clients.agents.codex import CODEX
from strata_cli.clients.agents.opencode import OPENCODE

AGENTS = {"claude-code": CLAUDE_CODE, "codex": CODEX, "opencode": OPENCODE}
