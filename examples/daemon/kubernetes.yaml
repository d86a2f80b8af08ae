# Build an image that has `pip install 'streamrec[all]'`, name it below, and put the bucket's keys in the
# secret streamrec-credentials (AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION).
# Once a changed ConfigMap has reached the pod, load it: kubectl exec deploy/streamrec -- sh -c 'kill -HUP 1'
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
    to = "s3://${BUCKET}/tables/clicks"
    format = "delta"  # It merges the small files that a trickle makes.
    commit_interval = 60
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: streamrec
spec:
  replicas: 1  # A destination has one writer.
  strategy:
    type: Recreate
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
