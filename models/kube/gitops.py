"""Which tool, if any, keeps an object as its repository or chart has it."""

from models.kube.objects import annotations_of, labels_of
from models.values import Json, dig

# The labels, annotations and field managers by which each tool marks what it owns. Flux comes before
# Helm, whose marks it also leaves.
_GITOPS = {
    "Argo CD": (
        "argocd.argoproj.io/tracking-id",
        "argocd.argoproj.io/instance",
        "argocd-controller",
        "argocd-application-controller",
    ),
    "Flux": (
        "kustomize.toolkit.fluxcd.io/name",
        "helm.toolkit.fluxcd.io/name",
        "kustomize-controller",
        "helm-controller",
    ),
    "Helm": ("meta.helm.sh/release-name", "helm", "app.kubernetes.io/managed-by=Helm"),
}


def managed_by(document: Json) -> str | None:
    """Names the tool that would put the object back as its repository or chart has it."""
    marks = {*labels_of(document), *annotations_of(document)}
    marks.update(f"{key}={value}" for key, value in labels_of(document).items())
    marks.update(entry.get("manager") for entry in dig(document, "metadata", "managedFields") or ())
    return next((tool for tool, signs in _GITOPS.items() if marks.intersection(signs)), None)
