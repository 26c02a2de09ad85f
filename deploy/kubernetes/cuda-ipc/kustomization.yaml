# KV from GPU to GPU between pods of one node, and over TCP between nodes.
# It gives up most of the isolation between these pods and their node.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: kvferry
resources: [../base]
configMapGenerator:
  - name: kvferry
    behavior: replace
    files: [config.json]
patches:
  - target: {kind: Deployment, name: prefill|decode}
    patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: server
      spec:
        template:
          spec:
            # Handles of ordinary GPU memory need one pid namespace.
            hostPID: true
            # The two sides meet on a socket in the node's /dev/shm, which nothing may cover.
            hostIPC: true
            containers:
              - name: vllm
                volumeMounts:
                  - {mountPath: /dev/shm, $patch: delete}
            volumes:
              - {name: shm, $patch: delete}
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: decode
      spec:
        template:
          spec:
            affinity:
              podAffinity:
                preferredDuringSchedulingIgnoredDuringExecution:
                  - weight: 100
                    podAffinityTerm:
                      topologyKey: kubernetes.io/hostname
                      labelSelector:
                        matchLabels: {app: prefill}
            containers:
              - name: vllm
                # Decode must be able to open prefill's GPU, and must compute only on its own,
                # which NVIDIA's device plugin names in NVIDIA_VISIBLE_DEVICES.
                securityContext: {privileged: true}
                command:
                  - sh
                  - -c
                  - CUDA_VISIBLE_DEVICES=${NVIDIA_VISIBLE_DEVICES:?} exec vllm serve "$@"
                  - sh
