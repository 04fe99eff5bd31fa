"""Parts of a reply that the APIs share."""

import uuid
from collections.abc import Iterable, Sequence

from strata_cli.base.json_values import Json
from strata_cli.engine.types.events import Candidate, Finish, Score


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex[:24]


def answer_logprobs(scores: Iterable[Score], *, with_ids: bool = False) -> list[Json]:
    def entry(of: Score | Candidate) -> Json:
        fields = {"token": of.piece.decode(errors="replace"), "logprob": of.logprob, "bytes": list(of.piece)}
        return {"id": of.token, **fields} if with_ids else fields

    return [{**entry(score), "top_logprobs": list(map(entry, score.top))} for score in scores if score.in_answer]


def timings(finishes: Sequence[Finish]) -> Json:
    """As llama-server reports them, with the exact finish cause and the expert hit rate besides."""
    read = sum(finish.prompt_tokens - finish.cached_tokens for finish in finishes)
    reading, writing = (max(getattr(f, name) for f in finishes) for name in ("prompt_seconds", "output_seconds"))
    return {
        "cache_n": sum(finish.cached_tokens for finish in finishes),
        "prompt_n": read,
        "prompt_ms": reading * 1000,
        "prompt_per_second": read / reading if reading else 0,
        "predicted_n": sum(finish.output_tokens for finish in finishes),
        "predicted_ms": writing * 1000,
        "predicted_per_second": sum(finish.tokens_per_second for finish in finishes),
        "draft_n": sum(finish.drafted_tokens for finish in finishes),
        "draft_n_accepted": sum(finish.accepted_tokens for finish in finishes),
        "finish_cause": finishes[0].reason,
        "expert_hit_rate": finishes[0].expert_hit_rate,
    }
