"""Divides the VRAM for experts between llama.cpp's cache and whole layers, where a GPU bounds a tensor's size.

The cache is one tensor for each of gate, up and down, shared by all of a GPU's layers whose experts have the same
types and sizes. If one is larger than the GPU takes, llama.cpp allocates it and then never uses it.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from strata_cli.planning.shape import Layer

# A GPU's last layers always use the cache. A whole layer's routes can't be counted, and are taken to be as many as a
# cached layer's. That takes two, since the model's last layer gets only the tokens whose logits are wanted.
_NEVER_WHOLE = 2


@dataclass(frozen=True)
class CachingGpu:
    share: float  # of the cache: llama.cpp takes one size, and divides it as it does the layers
    largest_tensor: int | None
    layers: Mapping[int, Layer]  # those with experts, by number
    head_layers: Sequence[Layer] = ()  # which share the cache if they are in the model's own file


@dataclass(frozen=True)
class CacheDivision:
    cache: float  # bytes, on all GPUs together
    whole_layers: frozenset[int] = frozenset()


def _bytes_per_largest_tensor(layers: Sequence[Layer]) -> float:
    """A cache's size over that of its largest tensor. Each kind of layer gets the same fraction of its experts."""
    by_kind: Counter[object] = Counter()
    for layer in layers:
        by_kind[layer.expert_tensors] += layer.largest_expert_tensor
    return sum(layer.expert_bytes for layer in layers) / max(by_kind.values())


def _largest_cache(gpu: CachingGpu, whole_layers: frozenset[int]) -> float:
    """The most that llama.cpp can be asked for, on all GPUs together, for this one to use its share."""
    if gpu.largest_tensor is None:
        return math.inf
    cached = [layer for number, layer in gpu.layers.items() if number not in whole_layers]
    ratio = min(_bytes_per_largest_tensor(cached), _bytes_per_largest_tensor([*cached, *gpu.head_layers]))
    return gpu.largest_tensor * ratio / gpu.share


def _layers_that_fit(gpu: CachingGpu, room: float) -> frozenset[int]:
    chosen = set()
    for number, layer in list(gpu.layers.items())[:-_NEVER_WHOLE]:
        if layer.expert_bytes <= room and layer.largest_expert_tensor <= (gpu.largest_tensor or math.inf):
            chosen.add(number)
            room -= layer.expert_bytes
    return frozenset(chosen)


def divide_cache(gpus: Sequence[CachingGpu], size: float) -> CacheDivision:
    """Of `size` bytes, the cache gets as many as the GPUs can use. A byte there serves more routes than in a layer."""
    cache = min(size, *(_largest_cache(gpu, frozenset()) for gpu in gpus))
    whole_layers = frozenset().union(*(_layers_that_fit(gpu, (size - cache) * gpu.share) for gpu in gpus))
    # With those layers gone, another kind of layer may get more of the cache.
    return CacheDivision(min(cache, *(_largest_cache(gpu, whole_layers) for gpu in gpus)), whole_layers)
