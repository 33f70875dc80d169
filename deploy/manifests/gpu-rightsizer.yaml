# The CronJob and the dashboard, read-only. Replace the image and https://prometheus.invalid.
# Written from the Helm chart by `python -m tests.deploy.plain_manifests`. See docs/running-in-a-cluster.md.
apiVersion: v1
kind: Namespace
metadata:
  name: gpu-rightsizer
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: gpu-rightsizer-dashboard
  namespace: gpu-rightsizer
  labels:
    app.kubernetes.io/name: gpu-rightsizer
    app.kubernetes.io/instance: gpu-rightsizer
    app.kubernetes.io/component: dashboard
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: gpu-rightsizer
      app.kubernetes.io/instance: gpu-rightsizer
      app.kubernetes.io/component: dashboard
  policyTypes:
  - Ingress
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpu-rightsizer-dashboard
  namespace: gpu-rightsizer
  labels:
    app.kubernetes.io/name: gpu-rightsizer
    app.kubernetes.io/instance: gpu-rightsizer
    app.kubernetes.io/component: dashboard
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpu-rightsizer
  namespace: gpu-rightsizer
  labels:
    app.kubernetes.io/name: gpu-rightsizer
    app.kubernetes.io/instance: gpu-rightsizer
    app.kubernetes.io/component: report
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: gpu-rightsizer-store
  namespace: gpu-rightsizer
  labels:
    app.kubernetes.io/name: gpu-rightsizer
    app.kubernetes.io/instance: gpu-rightsizer
    app.kubernetes.io/component: store
spec:
  accessModes:
  - ReadWriteOnce
  resources:
    requests:
      storage: 10Gi
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  labels:
    app.kubernetes.io/component: report
    app.kubernetes.io/instance: gpu-rightsizer
    app.kubernetes.io/name: gpu-rightsizer
  name: gpu-rightsizer:gpu-rightsizer:read
rules:
- apiGroups:
  - ''
  resources:
  - namespaces
  verbs:
  - get
- apiGroups:
  - ''
  resources:
  - pods
  - services
  - resourcequotas
  - limitranges
  verbs:
  - list
- apiGroups:
  - apps
  resources:
  - deployments
  - replicasets
  - statefulsets
  - daemonsets
  verbs:
  - list
- apiGroups:
  - batch
  resources:
  - jobs
  - cronjobs
  verbs:
  - list
- apiGroups:
  - metrics.k8s.io
  resources:
  - pods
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
  - resource.k8s.io
  resources:
  - resourceclaims
  - resourceclaimtemplates
  verbs:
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
  - list
- apiGroups:
  - batch.volcano.sh
  resources:
  - jobs
  verbs:
  - list
- apiGroups:
  - workload.codeflare.dev
  resources:
  - appwrappers
  verbs:
  - list
- apiGroups:
  - trainer.kubeflow.org
  resources:
  - trainjobs
  - trainingruntimes
  verbs:
  - list
- apiGroups:
  - jobset.x-k8s.io
  resources:
  - jobsets
  verbs:
  - list
- apiGroups:
  - leaderworkerset.x-k8s.io
  resources:
  - leaderworkersets
  verbs:
  - list
- apiGroups:
  - ray.io
  resources:
  - rayclusters
  - rayjobs
  - rayservices
  verbs:
  - list
- apiGroups:
  - serving.kserve.io
  resources:
  - inferenceservices
  - llminferenceservices
  - servingruntimes
  verbs:
  - list
- apiGroups:
  - frameworkcontroller.microsoft.com
  resources:
  - frameworks
  verbs:
  - list
- apiGroups:
  - argoproj.io
  resources:
  - workflows
  verbs:
  - list
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  labels:
    app.kubernetes.io/component: report
    app.kubernetes.io/instance: gpu-rightsizer
    app.kubernetes.io/name: gpu-rightsizer
  name: gpu-rightsizer:gpu-rightsizer:read-cluster
rules:
- apiGroups:
  - ''
  resources:
  - nodes
  - pods
  verbs:
  - list
- apiGroups:
  - kueue.x-k8s.io
  resources:
  - clusterqueues
  - localqueues
  - resourceflavors
  - cohorts
  verbs:
  - list
- apiGroups:
  - serving.kserve.io
  resources:
  - clusterservingruntimes
  verbs:
  - list
- apiGroups:
  - trainer.kubeflow.org
  resources:
  - clustertrainingruntimes
  verbs:
  - list
- apiGroups:
  - resource.k8s.io
  resources:
  - deviceclasses
  - resourceslices
  - resourceclaims
  verbs:
  - list
- apiGroups:
  - kai.scheduler
  resources:
  - configs
  - schedulingshards
  verbs:
  - list
- apiGroups:
  - ''
  resources:
  - namespaces
  verbs:
  - list
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  labels:
    app.kubernetes.io/component: report
    app.kubernetes.io/instance: gpu-rightsizer
    app.kubernetes.io/name: gpu-rightsizer
  name: gpu-rightsizer:gpu-rightsizer:read
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: gpu-rightsizer:gpu-rightsizer:read
subjects:
- kind: ServiceAccount
  name: gpu-rightsizer
  namespace: gpu-rightsizer
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  labels:
    app.kubernetes.io/component: report
    app.kubernetes.io/instance: gpu-rightsizer
    app.kubernetes.io/name: gpu-rightsizer
  name: gpu-rightsizer:gpu-rightsizer:read-cluster
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: gpu-rightsizer:gpu-rightsizer:read-cluster
subjects:
- kind: ServiceAccount
  name: gpu-rightsizer
  namespace: gpu-rightsizer
---
apiVersion: v1
kind: Service
metadata:
  name: gpu-rightsizer-dashboard
  namespace: gpu-rightsizer
  labels:
    app.kubernetes.io/name: gpu-rightsizer
    app.kubernetes.io/instance: gpu-rightsizer
    app.kubernetes.io/component: dashboard
spec:
  type: ClusterIP
  selector:
    app.kubernetes.io/name: gpu-rightsizer
    app.kubernetes.io/instance: gpu-rightsizer
    app.kubernetes.io/component: dashboard
  ports:
  - name: http
    port: 8501
    targetPort: http
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gpu-rightsizer-dashboard
  namespace: gpu-rightsizer
  labels:
    app.kubernetes.io/name: gpu-rightsizer
    app.kubernetes.io/instance: gpu-rightsizer
    app.kubernetes.io/component: dashboard
spec:
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/name: gpu-rightsizer
      app.kubernetes.io/instance: gpu-rightsizer
      app.kubernetes.io/component: dashboard
  template:
    metadata:
      labels:
        app.kubernetes.io/component: dashboard
        app.kubernetes.io/instance: gpu-rightsizer
        app.kubernetes.io/name: gpu-rightsizer
        gpu-rightsizer/store: gpu-rightsizer
    spec:
      serviceAccountName: gpu-rightsizer-dashboard
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
      affinity:
        podAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
          - topologyKey: kubernetes.io/hostname
            labelSelector:
              matchLabels:
                gpu-rightsizer/store: gpu-rightsizer
      automountServiceAccountToken: false
      volumes:
      - name: store
        persistentVolumeClaim:
          claimName: gpu-rightsizer-store
      - name: tmp
        emptyDir:
          sizeLimit: 1Gi
      containers:
      - name: dashboard
        command:
        - recommend
        args:
        - dashboard
        - --store=/store
        - --port=8501
        - --address=127.0.0.1
        - --stale-after=36h
        - --allowed-host=gpu-rightsizer-dashboard
        - --allowed-host=gpu-rightsizer-dashboard.gpu-rightsizer
        - --allowed-host=gpu-rightsizer-dashboard.gpu-rightsizer.svc
        - --allowed-host=gpu-rightsizer-dashboard.gpu-rightsizer.svc.cluster.local
        image: gpu-rightsizer:0.1.0
        imagePullPolicy: IfNotPresent
        terminationMessagePolicy: FallbackToLogsOnError
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop:
            - ALL
        ports:
        - name: http
          containerPort: 8501
        readinessProbe:
          exec:
            command:
            - python
            - -c
            - import http.client as h; c = h.HTTPConnection('127.0.0.1', 8501, timeout=8); c.request('GET', '/_stcore/health');
              raise SystemExit(c.getresponse().status != 200)
          timeoutSeconds: 10
        livenessProbe:
          exec:
            command:
            - python
            - -c
            - import http.client as h; c = h.HTTPConnection('127.0.0.1', 8501, timeout=8); c.request('GET', '/_stcore/health');
              raise SystemExit(c.getresponse().status != 200)
          initialDelaySeconds: 120
          periodSeconds: 60
          timeoutSeconds: 10
        resources:
          limits:
            memory: 2Gi
          requests:
            cpu: 100m
            memory: 512Mi
        volumeMounts:
        - name: store
          mountPath: /store
          readOnly: true
        - name: tmp
          mountPath: /tmp
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: gpu-rightsizer
  namespace: gpu-rightsizer
  labels:
    app.kubernetes.io/name: gpu-rightsizer
    app.kubernetes.io/instance: gpu-rightsizer
    app.kubernetes.io/component: report
spec:
  schedule: 17 */6 * * *
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 3600
  successfulJobsHistoryLimit: 1
  failedJobsHistoryLimit: 3
  jobTemplate:
    spec:
      activeDeadlineSeconds: 3600
      backoffLimit: 1
      template:
        metadata:
          labels:
            app.kubernetes.io/component: report
            app.kubernetes.io/instance: gpu-rightsizer
            app.kubernetes.io/name: gpu-rightsizer
            gpu-rightsizer/store: gpu-rightsizer
        spec:
          serviceAccountName: gpu-rightsizer
          enableServiceLinks: false
          securityContext:
            runAsNonRoot: true
            seccompProfile:
              type: RuntimeDefault
            runAsUser: 65532
            runAsGroup: 65532
            fsGroup: 65532
            fsGroupChangePolicy: OnRootMismatch
          affinity:
            podAffinity:
              requiredDuringSchedulingIgnoredDuringExecution:
              - topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    gpu-rightsizer/store: gpu-rightsizer
          restartPolicy: Never
          volumes:
          - name: store
            persistentVolumeClaim:
              claimName: gpu-rightsizer-store
          - name: tmp
            emptyDir:
              sizeLimit: 1Gi
          containers:
          - name: report
            command:
            - recommend
            args:
            - --all-namespaces
            - --prometheus-url=https://prometheus.invalid
            - --store=/store
            image: gpu-rightsizer:0.1.0
            imagePullPolicy: IfNotPresent
            terminationMessagePolicy: FallbackToLogsOnError
            securityContext:
              allowPrivilegeEscalation: false
              readOnlyRootFilesystem: true
              capabilities:
                drop:
                - ALL
            resources:
              limits:
                memory: 2Gi
              requests:
                cpu: 250m
                memory: 512Mi
            volumeMounts:
            - name: store
              mountPath: /store
            - name: tmp
              mountPath: /tmp
