"""Descriptions of GPUs, for tests that only plan."""

from strata_cli.planning.machine import Gpu


def card(name, size):
    """It can do what ggml's backend of that name can."""
    is_local = not name.startswith("RPC")
    return Gpu(name, "card", size, size, pins_memory=is_local, offloads=is_local, runs_strata_engine="CUDA" in name)
