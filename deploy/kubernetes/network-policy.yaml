# This confines the daemon. Sandboxes have no network in any case.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: emberd
spec:
  podSelector: &replicas
    matchLabels: { app.kubernetes.io/name: emberd }
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{ port: 16010 }]
      from:
        - namespaceSelector:
            matchLabels: { emberd-client: "true" }
    - ports: [{ port: 16011 }]
      from: [{ podSelector: *replicas }]
  egress:
    - ports: [{ port: 16011 }]
      to: [{ podSelector: *replicas }]
    - ports: [{ port: 53, protocol: UDP }, { port: 53, protocol: TCP }]
      to:
        - namespaceSelector:
            matchLabels: { kubernetes.io/metadata.name: kube-system }
    # The package index, and hosts that a profile is granted: nothing private or link-local.
    - ports: [{ port: 443 }]
      to:
        - ipBlock:
            cidr: 0.0.0.0/0
            except: [10.0.0.0/8, 100.64.0.0/10, 169.254.0.0/16, 172.16.0.0/12, 192.168.0.0/16]
