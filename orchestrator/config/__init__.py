"""The config file, and the expression language of its values, of templates and of `--where`."""
