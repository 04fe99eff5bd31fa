"""The KV caches of a model and of its draft head, as one."""

from strata_cli.llama.context import Context, State

_STREAM_PER_SLOT = b"DSV4"  # starts the state of the one cache that ignores kv_unified


class ModelMemory:
    """If the head's cache can't be cut or restored like the model's, it is emptied. That only costs some drafts."""

    def __init__(self, context: Context, head: Context | None, *, rewinds: bool) -> None:
        self._context, self._head = context, head
        self._contexts = [context, *([head] if head else [])]
        self.rewinds = rewinds
        self.window = context.scarce_window()
        # With a KV stream per slot, llama.cpp can't share cells. It copies them at the next batch, which would
        # overwrite a checkpoint that was restored in between.
        self.shares_cells = _STREAM_PER_SLOT not in context.save(0, partial=True)[:32].tobytes()

    def truncate(self, slot: int, position: int) -> bool:
        if self._head and not self._head.truncate(slot, position):
            self._head.truncate(slot, 0)
        return self._context.truncate(slot, position)

    def wipe(self) -> None:
        for context in self._contexts:
            context.wipe()

    def share(self, source: int, target: int) -> None:
        for context in self._contexts:
            context.share(source, target)

    def state_size(self, slot: int, *, partial: bool = False) -> int:
        return sum(context.state_size(slot, partial=partial) for context in self._contexts)

    def save(self, slot: int, *, partial: bool = False) -> tuple[State, ...]:
        return tuple(context.save(slot, partial=partial) for context in self._contexts)

    def restore(self, slot: int, state: tuple[State, ...], *, partial: bool = False) -> bool:
        if self._head and not (state[1:] and self._head.restore(slot, state[1], partial=partial)):
            self._head.truncate(slot, 0)
        return self._context.restore(slot, state[0], partial=partial)
