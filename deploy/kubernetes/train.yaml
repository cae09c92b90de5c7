# The replicas that run background jobs. For GPU nodes, use the image's gpu target, add
# nvidia.com/gpu to the limits, and mount an emptyDir at /tmp.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gradwire-train
spec:
  replicas: 1
  selector:
    matchLabels: &labels { app.kubernetes.io/name: gradwire, app.kubernetes.io/component: train }
  template:
    metadata:
      labels: *labels
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 80 # A job stores a checkpoint as it leaves.
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: gradwire
          image: gradwire
          envFrom:
            - secretRef: { name: gradwire }
          env:
            - { name: GRADWIRE_ROLE, value: train }
            - { name: GRADWIRE_MAX_JOBS, value: "2" }
            - { name: GRADWIRE_API_KEY_FILE, value: "" }
          ports:
            - { name: http, containerPort: 8000 }
          resources:
            requests: { cpu: "2", memory: 4Gi, ephemeral-storage: 10Gi }
            limits: { memory: 8Gi }
          startupProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 45
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
            failureThreshold: 6
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: cache, mountPath: /data }
      volumes:
        - { name: cache, emptyDir: {} }
