# Only prometheus.url is required. Where a value names a Secret or a ConfigMap, it is one of yours,
# in the release's namespace.

image:
  # No image is published. Build deploy/Dockerfile, push it, and name it here.
  repository: gpu-rightsizer
  tag: ""  # The chart's appVersion by default.
  digest: ""  # sha256:..., in place of the tag.
  pullPolicy: IfNotPresent
  pullSecrets: []  # Names.

prometheus:
  url: ""  # With any path prefix.
  # At most one of these five ways to log in.
  auth: ""  # aws, google or azure, for that cloud's managed service. The image needs the extra of that name.
  tokenSecret: {name: "", key: token}
  tokenFile: ""  # A path in the pod, for a token that something else puts there.
  serviceAccountToken: false  # Send the pod's own token. Needs https.
  basicAuthSecret: ""  # With the keys username and password.
  region: ""  # For auth: aws, if the URL does not name it.
  # The cloud identity: eks.amazonaws.com/role-arn, iam.gke.io/gcp-service-account or azure.workload.identity/client-id.
  # They go on the report's account and on that of the passes, and the identity must trust both. To log in with
  # keys instead, pass their variables in extraEnv.
  serviceAccountAnnotations: {}
  clientCertificateSecret: ""  # With the keys tls.crt and tls.key.
  # At most one private CA.
  caConfigMap: {name: "", key: ca.crt}
  caSecret: {name: "", key: ca.crt}
  headers: {}  # Such as X-Scope-OrgID: team. They show in the pod's spec, so no secrets.
  clusterLabel: ""  # NAME=VALUE, for a store that holds several clusters.

# A PrometheusRule that records the 15-minute means and peaks of every container and GPU, so that a first run reads
# few samples. It needs the Prometheus operator. Give the labels that your Prometheus selects.
recordingRules:
  enabled: false
  labels: {}
  cadvisorIntervalSeconds: 30  # How often cAdvisor is scraped. If it is wrong, CPU is read from the raw samples.

# What to report on. If empty: every namespace, or without rbac.clusterWide the release's own.
namespaces: []
window: ""  # Such as 90d. 15 days by default.
extraArgs: []  # More flags for the report, such as --sharing=kai.
extraEnv: []
config: ""  # The text of a TOML settings file.
prices: ""  # The text of a price file.

schedule: "17 */6 * * *"
timeZone: Etc/UTC
deadlineSeconds: 3600  # A run that takes longer is stopped. Runs never overlap.
shards: 1  # Pods that share the namespaces between them. More than one needs ReadWriteMany.
resources:
  requests: {cpu: 250m, memory: 512Mi}
  limits: {memory: 2Gi}

# A Deployment in place of the CronJob, with /metrics and /report over TLS. The chart makes the certificate,
# and the token for /metrics, and keeps them in the Secret gpu-rightsizer-serve-access.
serve:
  enabled: false
  reportTokenSecret: {name: "", key: token}  # Without it /report is closed.
  # These two need the Prometheus operator. Give the labels that your Prometheus selects.
  serviceMonitor: {enabled: false, interval: 2m, labels: {}}
  alerts:
    enabled: false
    labels: {}
    staleAfterHours: 36
    idleGpuHours: 100  # For one namespace, in the window.

# A CronJob that fills the dashboard's Health, MIG plan and back-test views. Empty for none.
extras:
  schedule: ""

store:
  existingClaim: ""
  accessMode: ReadWriteOnce  # Keeps the pods on one node. Say ReadWriteMany if the volume is.
  storageClass: ""
  size: 10Gi
  retention: ""  # 400d by default.
  keepOnUninstall: true

# By default it listens on its pod's loopback, which port-forward reaches, except under a VM runtime such as Kata.
dashboard:
  enabled: true
  # The names under which an Ingress or a Route offers it. With no login proxy and no networkPolicy, naming any
  # opens the dashboard to the network.
  hosts: []
  staleAfter: 36h
  serviceAccountAnnotations: {}
  resources:
    requests: {cpu: 100m, memory: 512Mi}
    limits: {memory: 2Gi}
  # A sidecar, and then the only way in. Each viewer sees the namespaces where they may list pods.
  loginProxy:
    enabled: false
    image: quay.io/oauth2-proxy/oauth2-proxy:v7.15.3
    args: []  # The provider's flags. The chart sets --http-address and --upstream.
    secret: ""  # Its keys become variables, such as OAUTH2_PROXY_CLIENT_SECRET.
    # Name only headers that the proxy overwrites: a viewer can forge any other.
    userHeader: X-Forwarded-Email
    groupsHeader: ""
    # As the API server's --oidc-username-prefix and --oidc-groups-prefix.
    userPrefix: ""
    groupPrefix: ""
    resources:
      requests: {cpu: 10m, memory: 32Mi}
      limits: {memory: 128Mi}

networkPolicy:
  enabled: true
  # Peers. If empty: anyone may reach the login proxy, and without one only port-forward works.
  # Without the proxy, naming any opens the dashboard to the network, with only this policy to guard it.
  dashboardFrom: []
  # Peers that may reach serve, where they still need its token. If empty: none.
  metricsFrom:
    - namespaceSelector:
        matchExpressions:
          - key: kubernetes.io/metadata.name
            operator: In
            values: [monitoring, openshift-monitoring, openshift-user-workload-monitoring]

rbac:
  create: true
  clusterWide: true  # If false, nothing cluster-scoped is made, and nodes are not read.
  # Such as view: bound in place of the chart's own reading role. A namespace's admin needs this, since they cannot
  # grant rights that they lack, such as those on kinds that are not installed. view reads ConfigMaps, but no Secrets.
  existingClusterRole: ""
  extraRules: []  # For kinds that `config` adds.

# A CronJob of `recommend reconcile`, whose account has only the rights of these actions. See docs/automation.md.
automation:
  actions: []  # Of publish, stop-idle, resize and repartition. The last needs every namespace in scope.
  # Patterns, such as "*", of those that need no annotation to opt in. The top-level namespaces limits what is read.
  namespaces: []
  confirm: false  # Until it is true, a pass only shows what it would do.
  schedule: "*/10 * * * *"
  # For stop-idle: [{namespace: jhub, url: "https://hub.example.org", tokenSecret: {name: hub, key: token}}]
  # Each may also have publicUrl, the address that its users know, and caConfigMap: {name: ..., key: ca.crt}.
  # Only a pass mounts the token.
  jupyterhubs: []
  extraRules: []  # get and patch, for kinds that `config` adds.
  # These need the Prometheus operator and, without `serve`, kube-state-metrics. serve.alerts turns them on too.
  alerts:
    enabled: false
    labels: {}
    staleAfterHours: 2  # Keep it above the time between two passes.
  # The policy's other keys, with their defaults:
  # model: performance
  # dryRun: []  # Actions that are only shown, even with confirm.
  # accept: []
  # stopIdleAfter: 24h
  # grace: 12h
  # maxSnooze: 30d
  # warnByEvent: false
  # stopGitops: false
  # restartAnnotated: false
  # undoRegressed: true
  # leaveNodes: []
  # maxPods: 5
  # maxNodes: 1
  # maxChanges: 25
  # waitTimeout: 10m
  # windows: []  # Such as [{schedule: "0 2 * * 6", duration: 4h, actions: [repartition]}], in timeZone.

# Tells the owners in each pass. With no action on, passes run for this alone, on the report's schedule.
notify:
  enabled: false
  secret: ""  # Its keys become variables: GPU_RIGHTSIZER_NOTIFY_URL, and any that routes name.
  emailDomains: []
  repeatAfter: 7d
  confirm: false  # Until it is true, the messages go only to the pod's log.

# Of the Lease that keeps passes and commands apart. If empty: kube-system, or without rbac.clusterWide
# the release's own. For any but kube-system, give --lease-namespace to commands run by hand.
leaseNamespace: ""

# applier.schedule and reclaim each turn on one action of the passes, for annotated workloads only. Once confirmed,
# it begins only in the first pass after each time of its schedule, as far as that pass's budget allows. With both on,
# they share reclaim's maxChanges, but at most 10. A key under automation overrides its counterpart here.

# An account that may change workloads.
applier:
  enabled: false
  schedule: ""  # At these times, a pass also resizes the workloads annotated gpu-rightsizer/apply: "true".
  confirm: false  # Until it is true, that is a dry run.
  model: performance
  undoRegressed: true  # Undo its own changes that did harm.

# Has the passes stop idle workloads, but only those under gpu-rightsizer/stop-idle-after.
reclaim:
  enabled: false
  confirm: false  # Until it is true, it only says what it would do.
  schedule: "20 * * * *"  # When warnings and stops may begin.
  grace: 12h  # From the warning to the earliest stop.
  warnByEvent: false  # Also stop a workload whose owner got no message, only an Event and an annotation.
  maxChanges: 10  # New warnings in one pass, and as many stops.
  allowGitops: false  # Also stop what Argo CD, Flux or Helm would start again.
  extraRules: []  # get and patch, for kinds that `config` adds.

# Warns of, or resizes, jobs and notebooks as they are submitted. See docs/changing-workloads.md.
webhook:
  enabled: false
  replicas: 1
  timeoutSeconds: 2  # After that, the API server admits the object as it is.
  maxAge: 24h  # With an older report, objects pass unchanged.
  excludedNamespaces: [kube-system, kube-public, kube-node-lease]  # And the release's own, and OpenShift's.
  extraKinds: []  # Batch kinds that `config` adds, as {apiGroups: [...], resources: [...]}.
  certificate:
    from: cert-manager  # Or openshift, or secret.
    issuerRef: {}  # For cert-manager; by default the chart makes a private CA.
    secret: ""  # For secret: with the keys tls.crt and tls.key.
    caBundle: ""  # For secret: the PEM of its CA.
  # Only the API server is answered. It is known by a secret path that the chart makes, or else by this:
  clientCaSecret: {name: "", key: ca.crt}  # The CA of the client certificate in its AdmissionConfiguration.
  # NetworkPolicy peers, such as the control plane's ipBlock, which also govern /metrics. If empty: anyone.
  callersFrom: []
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 1Gi}

# An account that may change the MIG layout of nodes. Nothing runs under it by itself.
mig:
  enabled: false
  operatorNamespace: gpu-operator  # Also for the action repartition. It must exist before the install.

openshift:
  enabled: false  # Leaves the UID and fsGroup to OpenShift. Helm detects it when it can see the cluster.
  # Reads thanos-querier with the pod's token and the service CA. "cluster" is for port 9091, and binds
  # cluster-monitoring-view. "tenancy" is for port 9092, and needs no cluster-wide rights.
  monitoring: ""

listenAddress: 0.0.0.0  # "::" on an IPv6 cluster.
userId: 65532  # Also the group, and the owner of the store's files.
podLabels: {}
podAnnotations: {}
nodeSelector: {}
tolerations: []
priorityClassName: ""
