"""Scenes for `gpu_scenes.play`: where a text's routes are computed, on a GPU that bounds a tensor's size."""

from typing import NamedTuple

import numpy as np

from strata_cli.base.expert_use import ExpertUse


class Reading(NamedTuple):
    logits: np.ndarray  # of every token
    reported: ExpertUse
    share_on_gpu: float  # of all routes, those that Strata's CPU kernels were not given
    info: object


def read(spec, text, sizes):
    """Reads the start of the text in batches of these sizes."""
    from strata_cli.llama.context import Chunk
    from strata_cli.llama.model import Model

    model, rows, reported = Model(spec, lambda _: None), [], ExpertUse()
    tokens = model.vocabulary.encode(text)
    for size in sizes:
        model.context.decode([Chunk(0, len(rows), tokens[len(rows) : len(rows) + size], size)])
        rows += [model.context.logits(index).copy() for index in range(size)]
        reported = reported.plus(model.tiers.after_step(), 1)
    routes = len(rows) * spec.shape.experts_used * len(spec.shape.layers)
    return Reading(np.array(rows), reported, 1 - model.tiers.counters()["routes"] / routes, model.info())


def read_as_if_bounded(largest_tensor, *arguments):
    """The GPU is said to take tensors up to this size, or of any if it is None, whatever it really takes."""
    from strata_cli.llama import devices

    devices._largest_tensor = lambda *_: largest_tensor
    return read(*arguments)
