"""Validate Kubernetes manifests against KubeRay's RayCluster CustomResourceDefinition (CRD).

The CRD embeds Kubernetes' schemas for a pod template, a Service and a volume claim, so those are
validated too. Unknown fields are errors, as with `kubectl apply --validate=strict`.
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jsonschema
import yaml

type Document = dict[str, Any]


def forbid_unknown_fields(schema: Document) -> None:
    if "properties" in schema and not schema.get("x-kubernetes-preserve-unknown-fields"):
        schema.setdefault("additionalProperties", False)
    children = [*schema.get("properties", {}).values(), schema.get("items")]
    for child in [*children, schema.get("additionalProperties")]:
        if isinstance(child, dict):
            forbid_unknown_fields(child)


def get_subschema(schema: Document, path: str) -> Document:
    """Return the schema at a dotted `path` of properties, where `*` selects an array's items."""
    for name in path.split("."):
        schema = schema["items"] if name == "*" else schema["properties"][name]
    return schema


def load_schemas(crd_file: Path) -> dict[str, Document]:
    """Return the schemas by manifest kind."""
    crd = yaml.load(crd_file.read_bytes(), yaml.CSafeLoader)
    versions = {version["name"]: version for version in crd["spec"]["versions"]}
    cluster = versions["v1"]["schema"]["openAPIV3Schema"]
    forbid_unknown_fields(cluster)
    pod_template = get_subschema(cluster, "spec.headGroupSpec.template")
    return {
        "RayCluster": cluster,
        "Service": get_subschema(cluster, "spec.headGroupSpec.headService"),
        "Deployment": {"properties": {"spec": {"properties": {"template": pod_template}}}},
        "PersistentVolumeClaim": {
            "properties": {
                "spec": get_subschema(
                    pod_template, "spec.volumes.*.ephemeral.volumeClaimTemplate.spec"
                )
            }
        },
    }


def find_errors(manifest: Document, schemas: dict[str, Document]) -> Iterator[str]:
    kind = manifest.get("kind")
    if kind not in schemas:
        yield f"kind is {kind}; expected one of {', '.join(schemas)}"
        return
    for error in jsonschema.Draft4Validator(schemas[kind]).iter_errors(manifest):
        yield f"{kind} {error.json_path}: {error.message}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("crd", type=Path, help="ray.io_rayclusters.yaml, from KubeRay or kubectl")
    parser.add_argument(
        "manifests", type=Path, nargs="?", default=Path(__file__).with_name("kuberay.yaml")
    )
    arguments = parser.parse_args()
    try:
        with arguments.manifests.open("rb") as file:
            manifests = list(filter(None, yaml.safe_load_all(file)))
        schemas = load_schemas(arguments.crd)
    except (OSError, yaml.YAMLError) as error:
        parser.error(str(error))
    except KeyError, TypeError:
        parser.error(f"{arguments.crd} is not the CRD of ray.io/v1 RayCluster")
    errors = [error for manifest in manifests for error in find_errors(manifest, schemas)]
    if errors:
        sys.exit("\n".join(f"{arguments.manifests}: {error}" for error in errors))
    print(f"{arguments.manifests}: {len(manifests)} manifests are valid")


if __name__ == "__main__":
    main()
