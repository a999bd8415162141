# For clients.
apiVersion: v1
kind: Service
metadata:
  name: emberd
spec:
  ports:
    - { name: http, port: 16010, targetPort: http }
---
# For the replicas to find each other. One is ready only once it has found itself here.
apiVersion: v1
kind: Service
metadata:
  name: emberd-replicas
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  ports:
    - { name: replicas, port: 16011, targetPort: replicas }
