"""Properties of the Compose and Kubernetes files that their schemas do not check."""

from pathlib import Path

import pytest
import yaml

DOCKER_DIRECTORY = Path(__file__).parents[2] / "docker"


@pytest.mark.parametrize("file_names", [["compose.yaml"], ["compose.yaml", "compose.cuda.yaml"]])
def test_compose_builds_each_tuner_image_once(file_names):
    services = {}
    for file_name in file_names:
        document = yaml.safe_load((DOCKER_DIRECTORY / file_name).read_text())
        for name, service in document["services"].items():
            services[name] = services.get(name, {}) | service
    used_images = {service["image"] for service in services.values()}
    built_images = [service["image"] for service in services.values() if "build" in service]
    assert sorted(built_images) == sorted(tag for tag in used_images if tag.startswith("tuner:"))


def test_kuberay_pods_share_tuner_home_and_contain_no_secret_value():
    documents = yaml.safe_load_all((DOCKER_DIRECTORY / "kuberay.yaml").read_text())
    specs = {document["kind"]: document.get("spec") for document in documents}
    cluster = specs["RayCluster"]
    assert "Secret" not in specs
    assert cluster["authOptions"]["mode"] == "token"
    for group in [cluster["headGroupSpec"], *cluster["workerGroupSpecs"], specs["Deployment"]]:
        pod = group["template"]["spec"]
        (container,) = pod["containers"]
        assert pod["volumes"][0]["persistentVolumeClaim"]["claimName"] == "tuner-runs"
        assert container["volumeMounts"][0]["mountPath"] == "/runs"
        assert all("valueFrom" in variable for variable in container.get("env", []))
