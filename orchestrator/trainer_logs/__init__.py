"""Reads a trainer's output into its progress and its first real error.

A framework's log format is an entry in formats.py, and a kind of failure one in signatures.py.
"""
