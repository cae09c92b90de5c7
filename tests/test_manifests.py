"""The Kubernetes and KServe files, against Kubernetes' strict schemas and a real server."""

from pathlib import Path

import pytest

from tests.servers import serving

validator = pytest.importorskip("kubernetes_validate")
yaml = pytest.importorskip("yaml")

DEPLOY = Path(__file__).parents[1] / "deploy"


def manifests():
    names = yaml.safe_load((DEPLOY / "kubernetes/kustomization.yaml").read_text())["resources"]
    texts = ((DEPLOY / "kubernetes" / name).read_text() for name in names)
    return [one for text in texts for one in yaml.safe_load_all(text)]


def kserves_pod():
    """A predictor is a pod's spec, with the scaling added."""
    service = yaml.safe_load((DEPLOY / "kserve/inference-service.yaml").read_text())
    spec = {k: v for k, v in service["spec"]["predictor"].items() if not k.endswith("Replicas")}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": service["metadata"], "spec": spec}


def test_each_fits_its_schema():
    for manifest in [*manifests(), kserves_pod()]:
        validator.validate(manifest, "1.34", strict=True)
        with pytest.raises(validator.ValidationError):
            validator.validate(
                manifest | {"spec": manifest["spec"] | {"x": 1}}, "1.34", strict=True
            )


def test_the_service_the_budget_and_the_autoscaler_find_the_serving_pods():
    found = {
        one["kind"]: one["spec"] for one in manifests() if one["metadata"]["name"] == "gradwire"
    }
    labels = found["Deployment"]["template"]["metadata"]["labels"]
    assert labels == found["Service"]["selector"]
    assert labels == found["PodDisruptionBudget"]["selector"]["matchLabels"]
    assert found["HorizontalPodAutoscaler"]["scaleTargetRef"]["name"] == "gradwire"


def test_each_pods_settings_start_a_server_whose_probes_need_no_key():
    pods = [one["spec"]["template"] for one in manifests() if one["kind"] == "Deployment"]
    for pod in [*pods, kserves_pod()]:
        (container,) = pod["spec"]["containers"]
        environment = {one["name"]: one["value"] for one in container["env"]}
        with serving(GRADWIRE_API_KEY="key", **environment) as server:
            paths = [v["httpGet"]["path"] for k, v in container.items() if k.endswith("Probe")]
            assert {server.client.get(path).status_code for path in paths} == {200}
