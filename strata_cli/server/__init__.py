"""The HTTP server: guards, one adapter for each API, and which model is loaded."""
