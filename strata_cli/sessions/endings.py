"""How a reply ended, in words."""

from strata_cli.engine.types.events import FinishReason

_ENDINGS = {
    FinishReason.STOP_STRING: "ended at a stop string",
    FinishReason.TOOL_CALLS: "ended with a tool call",
    FinishReason.END_OF_TURN: "finished",
    FinishReason.MAX_TOKENS: "cut at the token limit",
    FinishReason.REPETITION: "cut for repeating itself",
    FinishReason.CONTEXT_FULL: "cut because the context is full",
    FinishReason.BROKEN_CALL: "ended on a tool call that is not whole",
    FinishReason.CANCELLED: "stopped",
    FinishReason.FAILED: "failed",
    None: "interrupted",
}


def describe_ending(reason: FinishReason | None) -> str:
    return _ENDINGS[reason]


def is_whole(reason: FinishReason | None) -> bool:
    return reason in (FinishReason.END_OF_TURN, FinishReason.STOP_STRING, FinishReason.TOOL_CALLS)
