"""The only part of llama/ that may be imported outside a child process. It loads no native code."""
