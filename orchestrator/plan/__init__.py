"""From the sheet, the config and the state to the runs that a command makes. It writes nothing.

`rows` reads today's sheet and config, and `nodes` lists each row and stage with those it follows.
`staleness` finds each node's run. `actions` says what a command does to a node, `freezing` renders
its script, and `proposal` puts those together into the next state.
"""
