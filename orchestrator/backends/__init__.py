"""Where jobs run. A backend submits, takes a snapshot and cancels; it holds no policy."""
