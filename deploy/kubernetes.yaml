# Tidegate in front of engine pods that carry the label `app: vllm` and listen on port 8000.
# Set the image and the host name, and create the keys:
#
#   kubectl create secret generic tidegate --from-literal=TIDEGATE_API_KEY=... \
#     --from-literal=TIDEGATE_ADMIN_KEY=...
#
# For more than one replica, add TIDEGATE_SHARED_STATE to the secret: see docs/replicas.md.
apiVersion: v1
kind: ConfigMap
metadata:
  name: tidegate
data:
  tidegate.toml: |
    worker_dns = ["http://engines:8000"]
    ttft_slo_ms = 2000
    tpot_slo_ms = 50
    shutdown_delay_secs = 10  # until the ingress has stopped sending
    shutdown_drain_secs = 120
---
# Headless, so that its name resolves to each engine's own address.
apiVersion: v1
kind: Service
metadata:
  name: engines
spec:
  clusterIP: None
  selector:
    app: vllm
  ports:
    - name: http
      port: 8000
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tidegate
spec:
  replicas: 1
  strategy:
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: 1
  selector:
    matchLabels:
      app: tidegate
  template:
    metadata:
      labels:
        app: tidegate
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      terminationGracePeriodSeconds: 140  # above the delay plus the drain
      automountServiceAccountToken: false
      containers:
        - name: tidegate
          image: tidegate:0.1.0
          args: ["--config", "/etc/tidegate/tidegate.toml"]
          envFrom:
            - secretRef:
                name: tidegate
          ports:
            - name: http
              containerPort: 8000
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          resources:
            requests: {cpu: "1", memory: 512Mi}  # no CPU limit: throttling would show as gaps in streams
            limits: {memory: 4Gi}  # max_waiting_bytes for each class and for uploads, and some to spare
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - name: config
              mountPath: /etc/tidegate
      volumes:
        - name: config
          configMap:
            name: tidegate
---
apiVersion: v1
kind: Service
metadata:
  name: tidegate
spec:
  selector:
    app: tidegate
  ports:
    - name: http
      port: 8000
      targetPort: http
---
# The annotations are ingress-nginx's. Any other ingress needs the same five things.
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: tidegate
  annotations:
    nginx.ingress.kubernetes.io/proxy-body-size: 64m  # max_body_bytes
    nginx.ingress.kubernetes.io/proxy-buffering: "off"  # or tokens come in lumps
    nginx.ingress.kubernetes.io/proxy-request-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-read-timeout: "3700"  # queue_timeout_secs plus request_timeout_secs
    nginx.ingress.kubernetes.io/proxy-next-upstream: error  # a 503 is an answer, not a reason to send it again
spec:
  ingressClassName: nginx
  tls:
    - hosts: [llm.example.com]
      secretName: tidegate-tls
  rules:
    - host: llm.example.com
      http:
        paths:
          # Not /, which would publish /metrics.
          - path: /v1
            pathType: Prefix
            backend:
              service:
                name: tidegate
                port: {name: http}
