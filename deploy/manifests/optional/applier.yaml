# An account that may change workloads.
# Written from the Helm chart by `python -m tests.deploy.plain_manifests`. See docs/running-in-a-cluster.md.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpu-rightsizer-applier
  namespace: gpu-rightsizer
  labels:
    app.kubernetes.io/name: gpu-rightsizer
    app.kubernetes.io/instance: gpu-rightsizer
    app.kubernetes.io/component: applier
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  labels:
    app.kubernetes.io/component: applier
    app.kubernetes.io/instance: gpu-rightsizer
    app.kubernetes.io/name: gpu-rightsizer
  name: gpu-rightsizer:gpu-rightsizer-applier:workloads
rules:
- apiGroups:
  - apps
  resources:
  - deployments
  - statefulsets
  - daemonsets
  - replicasets
  verbs:
  - get
  - list
  - patch
- apiGroups:
  - batch
  resources:
  - cronjobs
  verbs:
  - get
  - list
  - patch
- apiGroups:
  - batch
  resources:
  - jobs
  verbs:
  - get
- apiGroups:
  - kubeflow.org
  resources:
  - notebooks
  - pytorchjobs
  - tfjobs
  - mpijobs
  verbs:
  - get
  - list
  - patch
- apiGroups:
  - ray.io
  resources:
  - rayclusters
  verbs:
  - get
  - list
  - patch
- apiGroups:
  - serving.kserve.io
  resources:
  - inferenceservices
  verbs:
  - get
  - list
  - patch
- apiGroups:
  - leaderworkerset.x-k8s.io
  resources:
  - leaderworkersets
  verbs:
  - get
  - list
  - patch
- apiGroups:
  - ''
  resources:
  - pods
  verbs:
  - get
  - list
- apiGroups:
  - ''
  resources:
  - events
  verbs:
  - create
- apiGroups:
  - ''
  resources:
  - namespaces
  - persistentvolumeclaims
  verbs:
  - get
- apiGroups:
  - ''
  resources:
  - resourcequotas
  - limitranges
  verbs:
  - list
- apiGroups:
  - autoscaling
  resources:
  - horizontalpodautoscalers
  verbs:
  - list
- apiGroups:
  - autoscaling.k8s.io
  resources:
  - verticalpodautoscalers
  verbs:
  - list
- apiGroups:
  - keda.sh
  resources:
  - scaledobjects
  verbs:
  - list
- apiGroups:
  - policy
  resources:
  - poddisruptionbudgets
  verbs:
  - list
- apiGroups:
  - kueue.x-k8s.io
  resources:
  - localqueues
  - workloads
  verbs:
  - list
- apiGroups:
  - keda.sh
  resources:
  - scaledobjects
  verbs:
  - get
  - patch
- apiGroups:
  - ''
  resources:
  - pods/eviction
  verbs:
  - create
- apiGroups:
  - ''
  resources:
  - pods
  verbs:
  - delete
- apiGroups:
  - ''
  resources:
  - pods/resize
  - pods
  verbs:
  - patch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  labels:
    app.kubernetes.io/component: applier
    app.kubernetes.io/instance: gpu-rightsizer
    app.kubernetes.io/name: gpu-rightsizer
  name: gpu-rightsizer:gpu-rightsizer-applier:room
rules:
- apiGroups:
  - ''
  resources:
  - nodes
  - pods
  verbs:
  - list
- apiGroups:
  - ''
  resources:
  - persistentvolumes
  verbs:
  - get
- apiGroups:
  - kueue.x-k8s.io
  resources:
  - clusterqueues
  - resourceflavors
  - cohorts
  verbs:
  - list
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  labels:
    app.kubernetes.io/component: applier
    app.kubernetes.io/instance: gpu-rightsizer
    app.kubernetes.io/name: gpu-rightsizer
  name: gpu-rightsizer:gpu-rightsizer-applier:budget
rules:
- apiGroups:
  - apps
  resources:
  - deployments
  - statefulsets
  - daemonsets
  - replicasets
  verbs:
  - get
  - list
- apiGroups:
  - batch
  resources:
  - jobs
  verbs:
  - get
  - list
- apiGroups:
  - kubeflow.org
  resources:
  - notebooks
  - pytorchjobs
  - tfjobs
  - mpijobs
  - jaxjobs
  - xgboostjobs
  - paddlejobs
  - mxjobs
  verbs:
  - get
  - list
- apiGroups:
  - workload.codeflare.dev
  resources:
  - appwrappers
  verbs:
  - get
  - list
- apiGroups:
  - trainer.kubeflow.org
  resources:
  - trainjobs
  verbs:
  - get
  - list
- apiGroups:
  - jobset.x-k8s.io
  resources:
  - jobsets
  verbs:
  - get
  - list
- apiGroups:
  - leaderworkerset.x-k8s.io
  resources:
  - leaderworkersets
  verbs:
  - get
  - list
- apiGroups:
  - ray.io
  resources:
  - rayclusters
  - rayjobs
  - rayservices
  verbs:
  - get
  - list
- apiGroups:
  - serving.kserve.io
  resources:
  - inferenceservices
  - llminferenceservices
  verbs:
  - get
  - list
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  labels:
    app.kubernetes.io/component: applier
    app.kubernetes.io/instance: gpu-rightsizer
    app.kubernetes.io/name: gpu-rightsizer
  name: gpu-rightsizer:gpu-rightsizer-applier:workloads
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: gpu-rightsizer:gpu-rightsizer-applier:workloads
subjects:
- kind: ServiceAccount
  name: gpu-rightsizer-applier
  namespace: gpu-rightsizer
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  labels:
    app.kubernetes.io/component: applier
    app.kubernetes.io/instance: gpu-rightsizer
    app.kubernetes.io/name: gpu-rightsizer
  name: gpu-rightsizer:gpu-rightsizer-applier:room
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: gpu-rightsizer:gpu-rightsizer-applier:room
subjects:
- kind: ServiceAccount
  name: gpu-rightsizer-applier
  namespace: gpu-rightsizer
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  labels:
    app.kubernetes.io/component: applier
    app.kubernetes.io/instance: gpu-rightsizer
    app.kubernetes.io/name: gpu-rightsizer
  name: gpu-rightsizer:gpu-rightsizer-applier:budget
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: gpu-rightsizer:gpu-rightsizer-applier:budget
subjects:
- kind: ServiceAccount
  name: gpu-rightsizer-applier
  namespace: gpu-rightsizer
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  labels:
    app.kubernetes.io/component: applier
    app.kubernetes.io/instance: gpu-rightsizer
    app.kubernetes.io/name: gpu-rightsizer
  name: gpu-rightsizer:gpu-rightsizer-applier:lease
  namespace: kube-system
rules:
- apiGroups:
  - coordination.k8s.io
  resourceNames:
  - gpu-rightsizer
  resources:
  - leases
  verbs:
  - get
  - create
  - update
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  labels:
    app.kubernetes.io/component: applier
    app.kubernetes.io/instance: gpu-rightsizer
    app.kubernetes.io/name: gpu-rightsizer
  name: gpu-rightsizer:gpu-rightsizer-applier:lease
  namespace: kube-system
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: gpu-rightsizer:gpu-rightsizer-applier:lease
subjects:
- kind: ServiceAccount
  name: gpu-rightsizer-applier
  namespace: gpu-rightsizer
