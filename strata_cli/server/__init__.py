"""The HTTP server: guards, one adapter for each API, and running in the background."""
