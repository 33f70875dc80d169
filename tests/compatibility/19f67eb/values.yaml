applier: {confirm: false, enabled: false, model: performance, schedule: '', undoRegressed: false}
config: ''
dashboard:
  enabled: true
  hosts: []
  loginProxy:
    args: []
    enabled: false
    groupPrefix: ''
    groupsHeader: ''
    image: quay.io/oauth2-proxy/oauth2-proxy:v7.15.3
    resources:
      limits: {memory: 128Mi}
      requests: {cpu: 10m, memory: 32Mi}
    secret: ''
    userHeader: X-Forwarded-Email
    userPrefix: ''
  resources:
    limits: {memory: 2Gi}
    requests: {cpu: 100m, memory: 512Mi}
  serviceAccountAnnotations: {}
  staleAfter: 36h
deadlineSeconds: 3600
extraArgs: []
extraEnv: []
extras: {schedule: ''}
image:
  digest: ''
  pullPolicy: IfNotPresent
  pullSecrets: []
  repository: gpu-rightsizer
  tag: ''
listenAddress: 0.0.0.0
mig: {enabled: false, operatorNamespace: gpu-operator}
namespaces: []
networkPolicy:
  dashboardFrom: []
  enabled: true
  metricsFrom:
  - namespaceSelector:
      matchExpressions:
      - key: kubernetes.io/metadata.name
        operator: In
        values: [monitoring, openshift-monitoring, openshift-user-workload-monitoring]
nodeSelector: {}
notify:
  confirm: false
  emailDomains: []
  enabled: false
  repeatAfter: 7d
  secret: ''
openshift: {enabled: false, monitoring: ''}
podAnnotations: {}
podLabels: {}
prices: ''
priorityClassName: ''
prometheus:
  auth: ''
  basicAuthSecret: ''
  caConfigMap: {key: ca.crt, name: ''}
  caSecret: {key: ca.crt, name: ''}
  clientCertificateSecret: ''
  clusterLabel: ''
  headers: {}
  region: ''
  serviceAccountAnnotations: {}
  serviceAccountToken: false
  tokenFile: ''
  tokenSecret: {key: token, name: ''}
  url: ''
rbac:
  clusterWide: true
  create: true
  existingClusterRole: ''
  extraRules: []
reclaim:
  allowGitops: false
  confirm: false
  enabled: false
  extraRules: []
  grace: 12h
  maxChanges: 10
  schedule: 20 * * * *
resources:
  limits: {memory: 2Gi}
  requests: {cpu: 250m, memory: 512Mi}
schedule: 17 */6 * * *
serve:
  alerts:
    enabled: false
    idleGpuHours: 100
    labels: {}
    staleAfterHours: 36
  enabled: false
  reportTokenSecret: {key: token, name: ''}
  serviceMonitor:
    enabled: false
    interval: 2m
    labels: {}
shards: 1
store: {accessMode: ReadWriteOnce, existingClaim: '', keepOnUninstall: true, retention: '',
  size: 10Gi, storageClass: ''}
timeZone: Etc/UTC
tolerations: []
userId: 65532
webhook:
  callersFrom: []
  certificate:
    caBundle: ''
    from: cert-manager
    issuerRef: {}
    secret: ''
  clientCaSecret: {key: ca.crt, name: ''}
  enabled: false
  excludedNamespaces: [kube-system, kube-public, kube-node-lease]
  extraKinds: []
  maxAge: 24h
  replicas: 1
  resources:
    limits: {memory: 1Gi}
    requests: {cpu: 100m, memory: 256Mi}
  timeoutSeconds: 2
window: ''
