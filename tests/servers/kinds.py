"""The kinds that tests name, and schemaless CRDs for the custom ones.

The API server stores and serves these objects for real, but no operator acts on them:
a test creates the pods that the operator would. Our own kind has the chart's CRD.
"""

from pathlib import Path

import yaml

OWN_CRD = Path(__file__).resolve().parents[2] / "deploy/helm/gpu-rightsizer/crds/sizerecommendations.yaml"
OWN_KINDS = {"SizeRecommendation": "gpu-rightsizer.io/v1alpha1"}

_BUILT_IN = {
    "v1": "ConfigMap Event LimitRange Namespace Node PersistentVolumeClaim Pod ResourceQuota Secret Service "
    "ServiceAccount",
    "apps/v1": "ControllerRevision DaemonSet Deployment ReplicaSet StatefulSet",
    "batch/v1": "CronJob Job",
    "autoscaling/v2": "HorizontalPodAutoscaler",
    "policy/v1": "PodDisruptionBudget",
    "coordination.k8s.io/v1": "Lease",
    "rbac.authorization.k8s.io/v1": "ClusterRole ClusterRoleBinding Role RoleBinding",
    "apiextensions.k8s.io/v1": "CustomResourceDefinition",
    "apiregistration.k8s.io/v1": "APIService",
}
_CUSTOM = {
    "kubeflow.org/v1": "Notebook PyTorchJob TFJob JAXJob XGBoostJob PaddleJob MXJob",
    "kubeflow.org/v2beta1": "MPIJob",
    "trainer.kubeflow.org/v1alpha1": "TrainJob TrainingRuntime ClusterTrainingRuntime",
    "jobset.x-k8s.io/v1alpha2": "JobSet",
    "leaderworkerset.x-k8s.io/v1": "LeaderWorkerSet",
    "ray.io/v1": "RayCluster RayJob RayService",
    "serving.kserve.io/v1beta1": "InferenceService",
    "serving.kserve.io/v1alpha1": "LLMInferenceService ServingRuntime ClusterServingRuntime",
    "workload.codeflare.dev/v1beta2": "AppWrapper",
    "frameworkcontroller.microsoft.com/v1": "Framework",
    "argoproj.io/v1alpha1": "Workflow",
    "kueue.x-k8s.io/v1beta2": "ClusterQueue Cohort LocalQueue ResourceFlavor Workload",
    "keda.sh/v1alpha1": "ScaledObject",
    "autoscaling.k8s.io/v1": "VerticalPodAutoscaler",
    "nvidia.com/v1": "ClusterPolicy",
}
NAMESAKES = {"Job": "batch.volcano.sh/v1alpha1"}  # by name alone, the built-in kind is meant
_CLUSTER_SCOPED = {
    "ClusterPolicy",
    "ClusterQueue",
    "Cohort",
    "Config",
    "ResourceFlavor",
    "SchedulingShard",
    "ClusterServingRuntime",
    "ClusterTrainingRuntime",
}

CUSTOM_KINDS = {kind: version for version, kinds in _CUSTOM.items() for kind in kinds.split()}
API_VERSIONS = (
    {kind: version for version, kinds in _BUILT_IN.items() for kind in kinds.split()}
    | CUSTOM_KINDS
    | OWN_KINDS
)


def crd(kind, api_version):
    """A CRD that accepts any content, with a status subresource as the real ones have."""
    if kind in OWN_KINDS:
        return yaml.safe_load(OWN_CRD.read_text())
    group, version = api_version.split("/")
    plural = kind.lower()[:-1] + "ies" if kind.endswith("cy") else kind.lower() + "s"
    metadata = {"name": f"{plural}.{group}"}
    if group.endswith(".k8s.io"):
        metadata["annotations"] = {"api-approved.kubernetes.io": "unapproved, test only"}
    served = {
        "name": version,
        "served": True,
        "storage": True,
        "subresources": {"status": {}},
        "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}},
    }
    return {
        "apiVersion": API_VERSIONS["CustomResourceDefinition"],
        "kind": "CustomResourceDefinition",
        "metadata": metadata,
        "spec": {
            "group": group,
            "scope": "Cluster" if kind in _CLUSTER_SCOPED else "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [served],
        },
    }
