# The replicas that answer requests. docs/cluster.md says how to make the Secret.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gradwire
spec:
  # The autoscaler sets the number.
  selector:
    matchLabels: &labels { app.kubernetes.io/name: gradwire, app.kubernetes.io/component: serve }
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  template:
    metadata:
      labels: *labels
    spec:
      enableServiceLinks: false # They would set GRADWIRE_PORT to the Service's address.
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 80
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: { matchLabels: *labels }
      containers:
        - name: gradwire
          image: gradwire
          envFrom:
            - secretRef: { name: gradwire }
          env:
            - { name: GRADWIRE_ROLE, value: serve }
            - { name: GRADWIRE_WORKERS, value: "2" }
            - { name: GRADWIRE_API_KEY_FILE, value: "" } # Each pod would make a key of its own.
          ports:
            - { name: http, containerPort: 8000 }
          resources:
            requests: { cpu: "2", memory: 4Gi, ephemeral-storage: 10Gi }
            limits: { memory: 8Gi }
          # No probe asks the database, so its outage takes no replica out of service.
          startupProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 45
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop: # SIGTERM closes the port, so the Service must have let go first.
              exec: { command: [sleep, "5"] }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: cache, mountPath: /data }
      volumes:
        - { name: cache, emptyDir: {} }
---
apiVersion: v1
kind: Service
metadata:
  name: gradwire
spec:
  selector: { app.kubernetes.io/name: gradwire, app.kubernetes.io/component: serve }
  ports:
    - { name: http, port: 8000, targetPort: http }
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: gradwire
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: gradwire }
  minReplicas: 2
  maxReplicas: 8 # Raise the database's max_connections with it.
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: { type: Utilization, averageUtilization: 70 }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: gradwire
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: gradwire, app.kubernetes.io/component: serve }
