"""The models that other programs keep on this disk. Their stores are only ever read."""
