apiVersion: apps/v1
kind: Deployment
metadata:
  name: emberd
spec:
  # The autoscaler sets the number of replicas, so that applying this again does not reset it.
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  template:
    spec:
      # Kubernetes unmasks /proc only for a pod that has a user namespace of its own.
      hostUsers: false
      automountServiceAccountToken: false
      # They would set EMBERD_PORT to the Service's URL.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: { type: Localhost, localhostProfile: emberd/seccomp.json }
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: emberd }
      containers:
        - name: emberd
          image: emberd
          args: [serve]
          ports:
            - { name: http, containerPort: 16010 }
            - { name: replicas, containerPort: 16011 }
          env:
            - name: EMBERD_API_KEY
              valueFrom:
                secretKeyRef: { name: emberd, key: api-key }
            - name: EMBERD_REPLICAS_SECRET
              valueFrom:
                secretKeyRef: { name: emberd, key: replicas-secret }
            - { name: EMBERD_REPLICAS_PEERS, value: emberd-replicas }
            - { name: EMBERD_LOG_FORMAT, value: json }
            # Under cgroup v2 a pod that is out of memory is killed whole, so all of these must fit at once.
            # A session with checkpoints can take twice its limit, and has its preloads besides.
            - { name: EMBERD_MAX_SANDBOXES, value: "6" }
            - { name: EMBERD_MAX_MEMORY, value: 512m }
            # A pod that goes over its ephemeral storage is evicted.
            - { name: EMBERD_SNAPSHOT_SPACE, value: 4g }
            - { name: EMBERD_PACKAGES_STORE_SIZE, value: 6g }
          resources:
            requests: { cpu: "2", memory: 8Gi }
            limits: { cpu: "2", memory: 8Gi, ephemeral-storage: 12Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
            # The kernel mounts no new /proc where a part of the old is covered. Each sandbox masks its own.
            procMount: Unmasked
          startupProbe:
            httpGet: { path: /api/v1/health, port: http }
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            httpGet: { path: /api/v1/health, port: http }
            timeoutSeconds: 10
          readinessProbe:
            httpGet: { path: /api/v1/ready, port: http }
            periodSeconds: 2
            timeoutSeconds: 12
          lifecycle:
            # Every node takes a moment to stop sending it connections.
            preStop:
              sleep: { seconds: 5 }
          volumeMounts:
            - { name: state, mountPath: /var/lib/emberd }
            - { name: packages, mountPath: /var/cache/emberd }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: state, emptyDir: {} }
        - { name: packages, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
