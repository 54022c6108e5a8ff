"""What a row asks of the backend, and whether the site can ever grant it."""
