"""The JSON Schema of a report: `python -m tests.docs.schema > docs/report.schema.json`."""

import json
import sys

from models.values import Value


def report_schema():
    """Writes a schema that every release meets: unknown fields are allowed, and defaults optional."""
    # Reading the fields' docstrings would slow the start of every command, so only this process does.
    Value.model_config["use_attribute_docstrings"] = True
    from models.report import Report

    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **Report.model_json_schema()}
    schema["required"] = ["schema_version", *schema["required"]]
    for definition in (schema, *schema["$defs"].values()):
        for field in definition.get("properties", {}).values():
            field.pop("title", None)  # only the field's name again
    return json.dumps(schema, indent=1) + "\n"


if __name__ == "__main__":
    sys.stdout.write(report_schema())
