"""Reads a trainer's output into its progress and its first real error.

A kind of failure is an entry in signatures.py. Each trainer's log format is in frameworks/.
"""
