# Every right that the chart can grant. templates/rbac.yaml says to whom, and where.
# docs/reference.md is written from these rules and the comment above each name.

# A report, in each namespace in scope.
read:
  - {apiGroups: [""], resources: [namespaces], verbs: [get]}
  - {apiGroups: [""], resources: [pods, services, resourcequotas, limitranges], verbs: [list]}
  - {apiGroups: [apps], resources: [deployments, replicasets, statefulsets, daemonsets], verbs: [list]}
  - {apiGroups: [batch], resources: [jobs, cronjobs], verbs: [list]}
  - {apiGroups: [metrics.k8s.io], resources: [pods], verbs: [list]}
  - {apiGroups: [autoscaling], resources: [horizontalpodautoscalers], verbs: [list]}
  - {apiGroups: [autoscaling.k8s.io], resources: [verticalpodautoscalers], verbs: [list]}
  - {apiGroups: [keda.sh], resources: [scaledobjects], verbs: [list]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list]}
  - {apiGroups: [kueue.x-k8s.io], resources: [localqueues, workloads], verbs: [list]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims, resourceclaimtemplates], verbs: [list]}
  - {apiGroups: [kubeflow.org], resources: [notebooks, pytorchjobs, tfjobs, mpijobs, jaxjobs, xgboostjobs, paddlejobs, mxjobs], verbs: [list]}
  - {apiGroups: [batch.volcano.sh], resources: [jobs], verbs: [list]}
  - {apiGroups: [workload.codeflare.dev], resources: [appwrappers], verbs: [list]}
  - {apiGroups: [trainer.kubeflow.org], resources: [trainjobs, trainingruntimes], verbs: [list]}
  - {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [list]}
  - {apiGroups: [leaderworkerset.x-k8s.io], resources: [leaderworkersets], verbs: [list]}
  - {apiGroups: [ray.io], resources: [rayclusters, rayjobs, rayservices], verbs: [list]}
  - {apiGroups: [serving.kserve.io], resources: [inferenceservices, llminferenceservices, servingruntimes], verbs: [list]}
  - {apiGroups: [frameworkcontroller.microsoft.com], resources: [frameworks], verbs: [list]}
  - {apiGroups: [argoproj.io], resources: [workflows], verbs: [list]}

# A report, across the cluster, to see which GPUs exist, who holds them and what queues admit.
readCluster:
  - {apiGroups: [""], resources: [nodes, pods], verbs: [list]}
  - {apiGroups: [kueue.x-k8s.io], resources: [clusterqueues, localqueues, resourceflavors, cohorts], verbs: [list]}
  - {apiGroups: [serving.kserve.io], resources: [clusterservingruntimes], verbs: [list]}
  - {apiGroups: [trainer.kubeflow.org], resources: [clustertrainingruntimes], verbs: [list]}
  - {apiGroups: [resource.k8s.io], resources: [deviceclasses, resourceslices, resourceclaims], verbs: [list]}
  - {apiGroups: [kai.scheduler], resources: [configs, schedulingshards], verbs: [list]}

# A report on every namespace.
findNamespaces:
  - {apiGroups: [""], resources: [namespaces], verbs: [list]}

# What thanos-querier checks on OpenShift's tenancy port.
tenancy:
  - {apiGroups: [metrics.k8s.io], resources: [pods], verbs: [get]}

# The webhook, across the cluster, to see opt-outs, what admits a size and how resized runs end.
webhook:
  - {apiGroups: [""], resources: [namespaces, nodes, resourcequotas, limitranges], verbs: [list, watch]}
  - {apiGroups: [kueue.x-k8s.io], resources: [localqueues, clusterqueues, resourceflavors, cohorts], verbs: [list, watch]}
  - {apiGroups: [batch, batch.volcano.sh], resources: [jobs], verbs: [list, watch]}
  - {apiGroups: [kubeflow.org], resources: [notebooks, pytorchjobs, tfjobs, mpijobs, jaxjobs, xgboostjobs, paddlejobs, mxjobs], verbs: [list, watch]}
  - {apiGroups: [workload.codeflare.dev], resources: [appwrappers], verbs: [list, watch]}
  - {apiGroups: [trainer.kubeflow.org], resources: [trainjobs], verbs: [list, watch]}
  - {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [list, watch]}
  - {apiGroups: [ray.io], resources: [rayjobs], verbs: [list, watch]}
  - {apiGroups: [frameworkcontroller.microsoft.com], resources: [frameworks], verbs: [list, watch]}
  - {apiGroups: [argoproj.io], resources: [workflows], verbs: [list, watch]}
# The webhook's memory of failed runs. The chart narrows this to one ConfigMap.
webhookState:
  - {apiGroups: [""], resources: [configmaps], verbs: [get, patch]}

# The dashboard behind a login proxy asks what each viewer may see.
review:
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
# The same, in each namespace in scope.
reviewLocally:
  - {apiGroups: [authorization.k8s.io], resources: [localsubjectaccessreviews], verbs: [create]}

# The action `publish`, beside `read`.
publish:
  - {apiGroups: [gpu-rightsizer.io], resources: [sizerecommendations], verbs: [get, list, create, patch, delete]}

# `reclaim` and the action `stop-idle`, beside `read`. What cannot be started again is only warned.
stop:
  - {apiGroups: [apps], resources: [deployments, statefulsets, replicasets], verbs: [get, patch]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get, patch]}
  - {apiGroups: [kubeflow.org], resources: [notebooks, pytorchjobs, tfjobs, mpijobs, jaxjobs, xgboostjobs, paddlejobs, mxjobs], verbs: [get, patch]}
  - {apiGroups: [workload.codeflare.dev], resources: [appwrappers], verbs: [get, patch]}
  - {apiGroups: [trainer.kubeflow.org], resources: [trainjobs], verbs: [get, patch]}
  - {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [get, patch]}
  - {apiGroups: [ray.io], resources: [rayclusters, rayjobs], verbs: [get, patch]}
  - {apiGroups: [""], resources: [namespaces, pods], verbs: [get]}
  - {apiGroups: [apps], resources: [daemonsets], verbs: [get]}
  - {apiGroups: [batch], resources: [cronjobs], verbs: [get]}
  - {apiGroups: [batch.volcano.sh], resources: [jobs], verbs: [get]}
  - {apiGroups: [frameworkcontroller.microsoft.com], resources: [frameworks], verbs: [get]}
  - {apiGroups: [argoproj.io], resources: [workflows], verbs: [get]}
  - {apiGroups: [kueue.x-k8s.io], resources: [workloads], verbs: [get, list, patch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
# The same, in a JupyterHub's namespace only, where a server's pod carries its own warning.
hub:
  - {apiGroups: [""], resources: [pods], verbs: [patch]}

# `apply`, `undo` and the action `resize`, in each namespace in scope.
workloads:
  - {apiGroups: [apps], resources: [deployments, statefulsets, daemonsets, replicasets], verbs: [get, list, patch]}
  - {apiGroups: [batch], resources: [cronjobs], verbs: [get, list, patch]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get]}
  - {apiGroups: [kubeflow.org], resources: [notebooks, pytorchjobs, tfjobs, mpijobs], verbs: [get, list, patch]}
  - {apiGroups: [ray.io], resources: [rayclusters], verbs: [get, list, patch]}
  - {apiGroups: [serving.kserve.io], resources: [inferenceservices], verbs: [get, list, patch]}
  - {apiGroups: [leaderworkerset.x-k8s.io], resources: [leaderworkersets], verbs: [get, list, patch]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - {apiGroups: [""], resources: [namespaces, persistentvolumeclaims], verbs: [get]}
  - {apiGroups: [""], resources: [resourcequotas, limitranges], verbs: [list]}
  - {apiGroups: [autoscaling], resources: [horizontalpodautoscalers], verbs: [list]}
  - {apiGroups: [autoscaling.k8s.io], resources: [verticalpodautoscalers], verbs: [list]}
  - {apiGroups: [keda.sh], resources: [scaledobjects], verbs: [list]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list]}
  - {apiGroups: [kueue.x-k8s.io], resources: [localqueues, workloads], verbs: [list]}
  # Only for --accept scale-to-zero, and to undo it:
  - {apiGroups: [keda.sh], resources: [scaledobjects], verbs: [get, patch]}
  # Only to replace the stuck pod of a StatefulSet that is rolled back:
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  - {apiGroups: [""], resources: [pods], verbs: [delete]}
  # Only for --in-place; `pods` is for the undo record of a pod that has no owner:
  - {apiGroups: [""], resources: [pods/resize, pods], verbs: [patch]}
# The same, across the cluster, to check for room before a rollout.
room:
  - {apiGroups: [""], resources: [nodes, pods], verbs: [list]}
  - {apiGroups: [""], resources: [persistentvolumes], verbs: [get]}
  - {apiGroups: [kueue.x-k8s.io], resources: [clusterqueues, resourceflavors, cohorts], verbs: [list]}
# `apply --plan`, `undo --plan` and the action `repartition`, with `workloads` and `room`, all across the cluster.
layouts:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, patch]}
  - {apiGroups: [""], resources: [pods/eviction, events], verbs: [create]}
  - {apiGroups: [nvidia.com], resources: [clusterpolicies], verbs: [get, list, patch]}
  - {apiGroups: [kueue.x-k8s.io], resources: [clusterqueues, localqueues, resourceflavors, cohorts], verbs: [list]}
  # Only for --patch-quotas, and to undo it:
  - {apiGroups: [""], resources: [resourcequotas], verbs: [get, patch]}
  - {apiGroups: [kueue.x-k8s.io], resources: [clusterqueues, cohorts], verbs: [get, patch]}
# The same, in the GPU operator's namespace.
operator:
  - {apiGroups: [""], resources: [configmaps], verbs: [get, list, create, delete]}
# Whoever changes anything, across the cluster, to count what other runs have under way. It is optional.
budget:
  - {apiGroups: [apps], resources: [deployments, statefulsets, daemonsets, replicasets], verbs: [get, list]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get, list]}
  - {apiGroups: [kubeflow.org], resources: [notebooks, pytorchjobs, tfjobs, mpijobs, jaxjobs, xgboostjobs, paddlejobs, mxjobs], verbs: [get, list]}
  - {apiGroups: [workload.codeflare.dev], resources: [appwrappers], verbs: [get, list]}
  - {apiGroups: [trainer.kubeflow.org], resources: [trainjobs], verbs: [get, list]}
  - {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [get, list]}
  - {apiGroups: [leaderworkerset.x-k8s.io], resources: [leaderworkersets], verbs: [get, list]}
  - {apiGroups: [ray.io], resources: [rayclusters, rayjobs, rayservices], verbs: [get, list]}
  - {apiGroups: [serving.kserve.io], resources: [inferenceservices, llminferenceservices], verbs: [get, list]}
# Whoever changes anything, in the Lease's namespace. It is optional.
lease:
  # The Lease is created with PUT, so the name limits `create` too.
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [gpu-rightsizer], verbs: [get, create, update]}
