"""Embedding and reranking models, each in a process of its own."""
