"""What to do next, as pure functions: no I/O and no clock.

Passes and previews come in through `assess` and `respond` in `decision.py`.
"""
