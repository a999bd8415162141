# For nodes with AppArmor, whose stock profile forbids mounts. A node without it refuses such a pod.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: emberd
      spec:
        template:
          spec:
            securityContext:
              appArmorProfile: { type: Localhost, localhostProfile: emberd-container }
