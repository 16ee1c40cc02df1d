# inlet on the file in the ConfigMap `inlet-pipeline`. Its state is all in the lake.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: inlet
spec:
  replicas: 1
  # A second process of a pipeline takes over from the first, which then fails.
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/name: inlet
  template:
    metadata:
      labels:
        app.kubernetes.io/name: inlet
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # Time for the last checkpoint. A kill loses nothing, but the work since the one before is done again.
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: inlet
          image: inlet
          command: [inlet, run, /etc/inlet/pipeline.yaml, --listen, "0.0.0.0:8181"]
          env:
            - name: INLET_LOG_FORMAT
              value: json
            # inlet does not listen beyond loopback without a token. The probes do not need it.
            - name: INLET_TOKEN
              valueFrom:
                secretKeyRef: { name: inlet, key: INLET_TOKEN }
          envFrom:
            - secretRef: { name: inlet }
          ports:
            - { name: http, containerPort: 8181 }
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            timeoutSeconds: 5
          # Half as much again as the pipeline's `memory`.
          resources:
            requests: { cpu: "1", memory: 768Mi }
            limits: { memory: 768Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - { name: pipeline, mountPath: /etc/inlet, readOnly: true }
            # For the lookup cache, and for `inlet verify` when it is run inside the pod.
            - { name: scratch, mountPath: /tmp }
      volumes:
        - { name: scratch, emptyDir: {} }
        - name: pipeline
          configMap: { name: inlet-pipeline }
