"""The CustomResourceDefinitions of the kinds that the chart makes.

No package registry that the tests use has their makers' files. cloudcoil's classes are generated from those of KEDA
and the Prometheus operator, so these two are made again from the classes' schemas. The HTTP add-on's accepts any spec.
"""

import os
from pathlib import Path

import yaml

# A folder of the makers' own files, to use in place of all three. Read on import, as tests run without such variables.
_FOLDER = os.environ.get("WEIGHTLIFT_TEST_CRDS")

_ANYTHING = {"x-kubernetes-preserve-unknown-fields": True}
_CONSTRAINTS = ("type", "required", "enum", "pattern", "minimum", "maximum", "minLength")


def definitions():
    if _FOLDER:
        return [
            found for path in Path(_FOLDER).glob("*.yaml") for found in yaml.safe_load_all(path.read_text()) if found
        ]
    # Importing these takes seconds.
    from cloudcoil.models.keda.v1alpha1 import ScaledObjectSpec
    from cloudcoil.models.prometheus_operator.v1 import ServiceMonitorSpec

    return [
        _definition("keda.sh", "v1alpha1", "ScaledObject", _schema_of(ScaledObjectSpec)),
        _definition("monitoring.coreos.com", "v1", "ServiceMonitor", _schema_of(ServiceMonitorSpec)),
        _definition("http.keda.sh", "v1beta1", "InterceptorRoute", _ANYTHING),
    ]


def _definition(group, version, kind, spec):
    plural, schema = f"{kind.lower()}s", {"openAPIV3Schema": {"type": "object", "properties": {"spec": spec}}}
    return {
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }


def _schema_of(model):
    """A pydantic class's schema in the form that Kubernetes takes, which has no references and no unions."""
    whole = model.model_json_schema()

    def convert(schema):
        if "$ref" in schema:
            return convert(whole["$defs"][schema["$ref"].rpartition("/")[2]])
        if "anyOf" in schema:
            first, *others = (choice for choice in schema["anyOf"] if choice != {"type": "null"})
            return _ANYTHING if others else convert(first)
        converted = {key: schema[key] for key in _CONSTRAINTS if key in schema}
        converted |= {key: convert(schema[key]) for key in ("items", "additionalProperties") if key in schema}
        if "properties" in schema:
            converted["properties"] = {name: convert(field) for name, field in schema["properties"].items()}
        return converted

    return convert(whole)
