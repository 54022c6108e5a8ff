"""Reference trainers. `sweep` runs them like any other script, and they use none of its code."""
