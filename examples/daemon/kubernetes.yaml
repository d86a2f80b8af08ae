# Two shards that move the records of a bucket's prefix into one Delta table, and delete what they have committed.
# Build an image that has `pip install 'streamrec[all]'`, name it below, and put the bucket's keys in the
# secret streamrec-credentials (AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION).
# Once a changed ConfigMap has reached a pod, load it: kubectl exec streamrec-0 -- sh -c 'kill -HUP 1'
#
# To go to three shards: scale to 0 replicas, and wait until the pods are gone. Then change the 2 in `shard` and
# in `replicas` to 3, take the # from the lines of start_from, and apply this file.
apiVersion: v1
kind: ConfigMap
metadata:
  name: streamrec
data:
  streamrec.toml: |
    [server]
    listen = "0.0.0.0:9478"  # Probes and Prometheus come from outside the pod.
    log_format = "json"

    [pipelines.clicks]
    source = "s3://${BUCKET}/incoming/clicks"
    files = "immutable"
    settle = 0  # An object appears whole.
    after_commit = "delete"
    retain = 86400
    shard = "${SHARD}/2"
    to = "s3://${BUCKET}/tables/clicks"
    format = "delta"  # It merges the small files that a trickle makes.
    partition_by = ["day"]  # A feature, or a folder such as day=2026-01-31 in the source.
    commit_interval = 60
    # start_from = [
    #   "s3://${BUCKET}/tables/clicks/_streamrec/writer-0-of-2",
    #   "s3://${BUCKET}/tables/clicks/_streamrec/writer-1-of-2",
    # ]
---
apiVersion: v1
kind: Service
metadata:
  name: streamrec
spec:
  clusterIP: None
  selector:
    app: streamrec
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: streamrec
spec:
  serviceName: streamrec
  replicas: 2  # One for each shard.
  podManagementPolicy: Parallel  # So that a shard that is not ready does not keep the next from starting.
  selector:
    matchLabels:
      app: streamrec
  template:
    metadata:
      labels:
        app: streamrec
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9478"
    spec:
      terminationGracePeriodSeconds: 15
      containers:
        - name: streamrec
          image: registry.example.com/streamrec:0.1.0
          command: [streamrec, serve, /etc/streamrec/streamrec.toml]
          env:
            - {name: BUCKET, value: my-bucket}
            - name: SHARD  # The label needs Kubernetes 1.28.
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
          envFrom:
            - secretRef:
                name: streamrec-credentials
          ports:
            - name: http
              containerPort: 9478
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            initialDelaySeconds: 15
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 1Gi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 10001
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
          volumeMounts:
            - {name: config, mountPath: /etc/streamrec, readOnly: true}
            - {name: spool, mountPath: /tmp}  # Parts wait here for their upload.
      volumes:
        - name: config
          configMap:
            name: streamrec
        - name: spool
          emptyDir: {}
