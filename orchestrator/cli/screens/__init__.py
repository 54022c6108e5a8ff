"""How things look. Each function here gives lines of text, and prints nothing."""
