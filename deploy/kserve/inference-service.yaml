# gradwire as a custom predictor, with the Secret of docs/cluster.md. Every stored model answers
# under /v2/models/NAME. It runs no jobs, since KServe may scale it down: see ../kubernetes/train.yaml.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: gradwire
spec:
  predictor:
    minReplicas: 2
    maxReplicas: 8
    enableServiceLinks: false
    containers:
      - name: kserve-container
        image: registry.example.com/gradwire:0.1.0 # Where you pushed the image.
        envFrom:
          - secretRef: { name: gradwire }
        env:
          - { name: PROTOCOL, value: v2 }
          - { name: GRADWIRE_ROLE, value: serve }
          - { name: GRADWIRE_WORKERS, value: "2" }
          - { name: GRADWIRE_API_KEY_FILE, value: "" }
        ports:
          - { containerPort: 8000, protocol: TCP }
        readinessProbe:
          httpGet: { path: /readyz, port: 8000 }
        resources:
          requests: { cpu: "2", memory: 4Gi }
          limits: { cpu: "2", memory: 8Gi }
        securityContext:
          runAsNonRoot: true
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: { drop: [ALL] }
          seccompProfile: { type: RuntimeDefault }
        volumeMounts:
          - { name: cache, mountPath: /data }
    volumes:
      - { name: cache, emptyDir: {} }
