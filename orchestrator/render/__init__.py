"""From a row to a checked script, and the resources that it asks for."""
