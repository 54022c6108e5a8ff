"""Checks requests and replies against Google's discovery document for the Sheets API."""

import json
import re
from importlib.resources import files

DOCUMENT = json.loads(
    (files("googleapiclient") / "discovery_cache/documents/sheets.v4.json").read_bytes()
)
_TYPES = {"string": str, "boolean": bool, "integer": int, "number": int | float, "any": object}


def _methods(resource):
    yield from resource.get("methods", {}).values()
    for inner in resource.get("resources", {}).values():
        yield from _methods(inner)


def method_for(verb, path, query):
    """The document's method, and the parameters in the path."""
    for method in _methods(DOCUMENT):
        pattern = re.sub(r"{(\w+)}", r"(?P<\1>[^/:]+)", method["path"])
        if method["httpMethod"] == verb and (found := re.fullmatch(f"/{pattern}", path)):
            for name, value in query.items():
                check(value, (DOCUMENT["parameters"] | method["parameters"])[name], name)
            if "fields" in query:
                check_mask(query["fields"], method["response"])
            return method, found.groupdict()
    raise AssertionError(f"there is no method {verb} {path}")


def check(value, schema, place):
    schema = _resolved(schema)
    if schema["type"] == "object":
        for name, inner in value.items():
            check(inner, schema["properties"][name], f"{place}.{name}")
    elif schema["type"] == "array":
        assert isinstance(value, list), place
        for item in value:
            check(item, schema["items"], place)
    else:
        assert isinstance(value, _TYPES[schema["type"]]), place
        assert value in schema.get("enum", [value]), place
        assert schema.get("format") != "int32" or abs(value) < 2**31, place


def check_mask(mask, schema):
    for path in mask.split(","):
        inner = schema
        for name in path.split("."):
            inner = _resolved(inner)
            inner = _resolved(inner.get("items", inner))["properties"][name]


def _resolved(schema):
    return DOCUMENT["schemas"][schema["$ref"]] if "$ref" in schema else schema
