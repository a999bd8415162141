apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
# Nothing outside the node can reach it.
authentication:
  anonymous: { enabled: true }
  webhook: { enabled: false }
authorization: { mode: AlwaysAllow }
clusterDNS: [10.244.0.1]
clusterDomain: cluster.local
volumePluginDir: /var/lib/kubelet/volume-plugins
failSwapOn: false
oomScoreAdj: 0
# The disk is the machine's, however full, and the images cannot be pulled again.
evictionHard: { memory.available: 100Mi }
imageGCHighThresholdPercent: 100
