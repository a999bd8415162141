apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: emberd
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: emberd }
  minReplicas: 3
  maxReplicas: 20
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: { type: Utilization, averageUtilization: 70 }
  behavior:
    # A replica that goes takes its sessions with it.
    scaleDown:
      stabilizationWindowSeconds: 900
      policies: [{ type: Pods, value: 1, periodSeconds: 300 }]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: emberd
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: { app.kubernetes.io/name: emberd }
