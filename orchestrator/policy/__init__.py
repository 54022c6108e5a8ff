"""What to do next, as pure functions: no I/O and no clock.

`decision.decide` is the one entry for passes and previews. The runner imports `policy` alone.
"""
