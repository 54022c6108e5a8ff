"""From a sheet and its config to rows with indexes, and from those to checked scripts."""
