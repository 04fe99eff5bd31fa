"""Runs a function in a new process, since ggml has one registry of backends for each."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor


def apart(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
