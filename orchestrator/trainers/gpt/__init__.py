"""A small GPT on torch and accelerate, with data parallelism."""
