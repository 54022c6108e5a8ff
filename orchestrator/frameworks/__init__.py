"""What `sweep` knows of each trainer, in a module or a package that is named for it.

Three modules list what the trainers declare, so that a job never imports the rules for flags:
`logs` has their log formats, `checkpoints` their layouts, and `templates` their flags.
"""
