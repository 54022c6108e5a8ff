"""From a sheet and its config to rows, with their values, indexes and edits."""
