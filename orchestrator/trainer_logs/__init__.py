"""Reads a trainer's output: how far it came, and the first thing that went wrong."""
