"""What can go wrong in native code, as types that a caller can act on."""

from enum import IntEnum

from strata_cli.base.errors import EngineError


class OutOfMemoryError(EngineError):
    """RAM or VRAM could not be allocated. A smaller plan may work."""


class KernelsError(EngineError):
    """A failure of Strata's own backend. After one in a step, that step's results are wrong and the model can go on."""

    advice = "Try again."

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return f"Strata's kernels failed: {self.reason}.\n{self.advice}"


class KernelsOutOfMemoryError(KernelsError, OutOfMemoryError):
    advice = "Close other programs, or lower --expert-cache or --ram-budget-gib."


class ExpertReadError(KernelsError):
    advice = "Check the drive, and run `strata models verify`."


class LateStepError(KernelsError):
    """The CPU was held up for so long that the GPU stopped waiting for it."""


class PinningRefusedError(KernelsError):
    advice = "Close other programs that use the GPU, or pass --expert-engine llama."


class Code(IntEnum):
    """What the kernels' C functions return, as in kernels/ggml/export.h."""

    OK = 0
    BROKEN = 1
    OUT_OF_MEMORY = 2
    UNREADABLE = 3
    LATE = 4
    PINNING_REFUSED = 5


ERROR_OF_CODE: dict[Code, type[KernelsError]] = {
    Code.BROKEN: KernelsError,
    Code.OUT_OF_MEMORY: KernelsOutOfMemoryError,
    Code.UNREADABLE: ExpertReadError,
    Code.LATE: LateStepError,
    Code.PINNING_REFUSED: PinningRefusedError,
}
