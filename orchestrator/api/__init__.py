"""`Sweep`, and a module for each of its larger operations."""
