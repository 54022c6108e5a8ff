"""Plain records that the other parts pass around. Nothing here does I/O."""
