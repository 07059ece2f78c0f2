# rawproxy as a native sidecar (Kubernetes 1.29 and later): it starts before the application, and stops after it.
#   kubectl create secret generic rawproxy-keys --from-file=openai=./openai.key
apiVersion: v1
kind: ConfigMap
metadata:
  name: rawproxy
data:
  config.yaml: |
    listen: 127.0.0.1:8080  # this pod only, so it needs no tokens
    admin: 0.0.0.0:9090     # for the kubelet and Prometheus
    drain: 25s
    providers:
      openai:
        vendor: openai
        keys: [{file: keys/openai}]
    routes:
      - model: "*"
        to: openai
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: app
spec:
  selector:
    matchLabels: {app: app}
  template:
    metadata:
      labels: {app: app}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9090"}
    spec:
      terminationGracePeriodSeconds: 60  # the application's own shutdown, and then `drain`
      initContainers:
        - name: rawproxy
          image: rawproxy:0.3.0  # built from deploy/Dockerfile, and pushed where the cluster can pull it
          restartPolicy: Always  # this is what makes it a sidecar
          ports:
            - {name: admin, containerPort: 9090}
          startupProbe: {httpGet: {path: /readyz, port: admin}, periodSeconds: 1, failureThreshold: 30}
          readinessProbe: {httpGet: {path: /readyz, port: admin}, periodSeconds: 5, timeoutSeconds: 3}
          livenessProbe: {httpGet: {path: /healthz, port: admin}, periodSeconds: 10, timeoutSeconds: 5}
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 1Gi}  # and no CPU limit: being throttled is a stutter
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:  # no subPath, which would never see an update
            - {name: rawproxy, mountPath: /etc/rawproxy, readOnly: true}
      containers:
        - name: app
          image: your-app:1.0
          env:
            - {name: OPENAI_BASE_URL, value: "http://127.0.0.1:8080/v1"}
            - {name: OPENAI_API_KEY, value: unused}
      volumes:
        - name: rawproxy
          projected:
            sources:
              - configMap: {name: rawproxy}
              - secret:
                  name: rawproxy-keys
                  items: [{key: openai, path: keys/openai}]
