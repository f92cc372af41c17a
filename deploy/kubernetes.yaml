# One ovserve pod. Push the two images to your registry and name them below, then:
#
#   kubectl create secret generic ovserve --from-literal=api-key=KEY
#   kubectl apply -f deploy/kubernetes.yaml

apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: ovserve-models
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: { storage: 20Gi }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ovserve
spec:
  replicas: 1
  strategy: { type: Recreate } # the volume has one writer
  selector:
    matchLabels: { app: ovserve }
  template:
    metadata:
      labels: { app: ovserve }
    spec:
      terminationGracePeriodSeconds: 30 # above --drain_seconds
      securityContext: { runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001 }
      initContainers:
        - name: export
          image: ovserve:export
          command: [ovserve, pull, --source_model, HuggingFaceTB/SmolLM2-360M-Instruct]
          volumeMounts: [{ name: models, mountPath: /models }]
      containers:
        - name: ovserve
          image: ovserve:latest
          args: [--model_path, /models/HuggingFaceTB/SmolLM2-360M-Instruct, --model_name, llm, --log_format, json]
          env:
            - name: API_KEY
              valueFrom:
                secretKeyRef: { name: ovserve, key: api-key }
          ports:
            - { name: rest, containerPort: 8000 }
            - { name: grpc, containerPort: 9000 }
          resources: # the KV cache's budget follows the memory limit
            requests: { cpu: "4", memory: 6Gi }
            limits: { memory: 6Gi }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          startupProbe:
            httpGet: { path: /v2/health/ready, port: rest }
            periodSeconds: 5
            failureThreshold: 120
          readinessProbe:
            httpGet: { path: /v2/health/ready, port: rest }
            periodSeconds: 5
          livenessProbe:
            httpGet: { path: /v2/health/live, port: rest }
            periodSeconds: 10
            timeoutSeconds: 5
          volumeMounts: [{ name: models, mountPath: /models }]
      volumes:
        - name: models
          persistentVolumeClaim: { claimName: ovserve-models }
---
apiVersion: v1
kind: Service
metadata:
  name: ovserve
spec:
  selector: { app: ovserve }
  ports:
    - { name: rest, port: 8000, targetPort: rest }
    - { name: grpc, port: 9000, targetPort: grpc }
