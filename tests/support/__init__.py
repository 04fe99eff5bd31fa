"""Helpers for the tests: tiny models, scripted models, mock servers and ways to run the program."""
