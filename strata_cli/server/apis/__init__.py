"""One adapter for each API. Each reads a body into a Turn or a Request, and writes events back out."""
