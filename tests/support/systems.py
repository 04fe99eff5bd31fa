"""Machines for the set-up to look at."""

from strata_cli.installer.hardware import System

COMPILER = {"c++ --version": "g++ 12"}


def nvidia(cuda="13.0", card="8.9"):
    return {"nvidia-smi -L": "GPU 0: GeForce", "--format=csv,noheader": card, "nvidia-smi": f"CUDA Version: {cuda}"}


def system(root, name="Linux", programs=(), outputs=None, **environment):
    """A command prints the first of `outputs` whose key is a part of it."""

    def output_of(command):
        return next((text for part, text in (outputs or {}).items() if part in " ".join(command)), "")

    def which(program):
        return f"/bin/{program}" if program in programs else None

    return System(name, "x86_64", environment, which, output_of, root)
