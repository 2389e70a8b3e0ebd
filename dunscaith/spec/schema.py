"""The job file as JSON Schema.

It accepts all that the parser does. It cannot see what depends on several keys, such as a cause in
two rules, or a torchrun flag that contradicts `nodes`.
"""

from collections.abc import Iterable
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from dunscaith.spec.built_in import BUILT_IN
from dunscaith.spec.job import JobFile
from dunscaith.spec.model import Model
from dunscaith.spec.namespace import Namespace
from dunscaith.spec.variables import RESERVED_PREFIX
from dunscaith.spec.words import Action

Schema = dict[str, Any]

_NULL = {"type": "null"}
_VARIABLE = {"pattern": f"^(?!{RESERVED_PREFIX})[^=\\u0000]+$"}


def job_schema(namespaces: Iterable[Namespace]) -> Schema:
    known = (*BUILT_IN, *namespaces)
    models: tuple[type[Model], ...] = (JobFile, *(each.options for each in known))
    _, generated = models_json_schema([(model, "validation") for model in models])
    parts: dict[str, Schema] = generated["$defs"]
    for part in parts.values():
        _allow_empty_keys(part)
    for each in known:
        part = parts[each.options.__name__]
        part["properties"]["namespace"], part["required"] = {"const": each.name}, ["namespace"]
    parts["Rule"]["allOf"] = _rule_conditions()
    top = parts.pop(JobFile.__name__)
    extension = {"oneOf": [{"$ref": f"#/$defs/{each.options.__name__}"} for each in known]}
    top["properties"]["extensions"] = {"type": ["array", "null"], "items": extension}
    for part, key in ((top, "env"), (parts["Role"], "env"), (parts["Launch"], "secrets")):
        part["properties"][key]["propertyNames"] = _VARIABLE
    dialect = GenerateJsonSchema.schema_dialect
    return {"$schema": dialect, **top, "title": "dunscaith job file", "$defs": parts}


def _allow_empty_keys(part: Schema) -> None:
    """Let every optional key be null, since the reader treats that as leaving the key out."""
    for key, given in part.get("properties", {}).items():
        description = {name: given.pop(name) for name in ("description",) if name in given}
        kind = {name: value for name, value in given.items() if name not in ("title", "default")}
        if key not in part.get("required", ()) and _NULL not in kind.get("anyOf", ()):
            kind = {"anyOf": [kind, _NULL]}
        part["properties"][key] = description | kind


def _rule_conditions() -> list[Schema]:
    counted = [action for action in Action if action.has_budget]
    budget = {"required": ["budget"], "properties": {"budget": {"type": "integer", "minimum": 1}}}
    return [
        {
            "if": {"properties": {"action": {"enum": counted}}},
            "then": budget,
            "else": {"properties": {"budget": _NULL}},
        },
        {
            "if": {"properties": {"action": {"const": Action.HOLD}}},
            "else": {"properties": {"for": _NULL}},
        },
    ]
