"""Requests in, events out: scheduling, the prefix cache, drafting and how a reply ends."""
