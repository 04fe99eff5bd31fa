"""What a model needs and what a machine has, and so what goes where. It loads no native code."""
