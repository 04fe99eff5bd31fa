"""The batch that a projector's pictures need. Where a picture's tokens all attend to each other, it can't be split."""

from strata_cli.packs.header import Header

# The most tokens in such a picture, by projector type. llama.cpp has these built in, and the file doesn't say.
_LARGEST_PICTURES = {"gemma3": 256, "gemma4v": 1120, "gemma4uv": 1120, "deepseek4v": 384, "sensenova_u1": 4096}
_CAUSAL_GEMMA_4_WIDTHS = (1536, 2560)  # of E2B and E4B, which read a picture's tokens in order


def picture_batch(projector: Header) -> int:
    """In tokens. It is 0 if pictures may be split over batches."""
    metadata = projector.metadata
    kind = metadata.get("clip.vision.projector_type") or metadata.get("clip.projector_type")
    if kind == "gemma4v" and metadata.get("clip.vision.projection_dim") in _CAUSAL_GEMMA_4_WIDTHS:
        return 0
    return _LARGEST_PICTURES.get(str(kind), 0)
