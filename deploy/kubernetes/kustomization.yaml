# Three replicas. docs/deploy.md says what the cluster needs first: the image, the Secret, and the
# seccomp profile on each node.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

namespace: emberd
labels:
  - pairs: { app.kubernetes.io/name: emberd }
    includeSelectors: true

resources:
  - namespace.yaml
  - deployment.yaml
  - services.yaml
  - network-policy.yaml
  - scaling.yaml

images:
  # Set newName to where you have pushed it.
  - name: emberd
    newTag: latest
