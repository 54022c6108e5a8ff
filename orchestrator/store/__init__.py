"""The files of a sweep: where they lie, who writes them, and how a crash leaves them whole."""
