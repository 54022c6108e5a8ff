"""A pass: read the state, ask the backend, decide, act, write back."""
