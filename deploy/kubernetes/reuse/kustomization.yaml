# Each prefill keeps KV in host memory and on its node's drive, and loads from the other prefills.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: kvferry
resources: [../base, peers.yaml]
configMapGenerator:
  - name: kvferry-prefill
    files: [config.json]
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: prefill
      spec:
        template:
          spec:
            containers:
              - name: vllm
                env:
                  - name: KV_TRANSFER_CONFIG
                    valueFrom:
                      configMapKeyRef: {name: kvferry-prefill, key: config.json}
                resources:
                  # The store is pinned whole.
                  requests: {memory: 48Gi}
                volumeMounts:
                  - {name: kv, mountPath: /var/cache/kvferry}
            volumes:
              - name: config
                configMap: {name: kvferry-prefill}
              # It outlives the pod, and the prefills of one node share it. Put it on a fast drive.
              - name: kv
                hostPath: {path: /var/cache/kvferry, type: DirectoryOrCreate}
  - target: {kind: NetworkPolicy, name: kv}
    patch: |
      - {op: replace, path: /spec/ingress/0/ports/0/endPort, value: 5663}
      - op: add
        path: /spec/ingress/0/from/-
        value: {podSelector: {matchLabels: {app: prefill}}}
