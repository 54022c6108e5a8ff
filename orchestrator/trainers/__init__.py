"""Reference trainers. To `sweep` they are like any user's script: neither imports the other."""
