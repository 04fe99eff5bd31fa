"""From a conversation to a prompt: the template, what is fed to it, and where each message lands."""
