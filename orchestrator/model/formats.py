"""The number of the format in which everything is stored. `store/migrate.py` reads the earlier."""

from msgspec import Struct

FORMAT = 3


class Versioned(Struct, frozen=True, tag_field="format", tag=FORMAT):
    """A record that has a file or a line to itself, and so says which format it has."""
